"""What the reranker's tests and its comparison with transformers share."""

import json
import subprocess

QUESTION = "When does the ferry to Lundmoor leave?"
PASSAGES = [
    "The ferry to Lundmoor leaves from the north pier at a quarter past six.",
    "The ferry to Skarness was cancelled for the winter.",
    "def trim_path(path):\n    return re.sub('/+', '/', path)",
    "Die Fähre nach Lundmoor legt um Viertel nach sechs ab. 渡し船",
    "Boats sail at noon. " * 130,  # longer than the model reads
    "-",
]
# From transformers; tests/oracle/test_cross_encoder.py checks them.
RECORDED_LOGITS = [7.4472, -3.2093, -11.3357, -5.6549, -10.6517, -9.8256]


def rerank(build, folder, texts, mode="cpu"):
    command = [build / "tests" / "rerank", folder, mode]
    return json.loads(subprocess.run(command, input=json.dumps(texts).encode(), capture_output=True, check=True).stdout)
