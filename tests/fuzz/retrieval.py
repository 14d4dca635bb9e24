"""Seeds for retrieval.c, which between them use every field; and the BERT that it runs."""

import json
import sys
from pathlib import Path

from model_seeds import bert, write_folder

write_folder(Path(sys.argv[2], "fuzz/bert"), *bert())  # a level down, where no test takes it for a chat model

LONG = "a aa, " * 12
OPTIONS = {"dimensions": 2, "encoding_format": "base64", "embd_normalize": 2, "truncate_prompt_tokens": 5}
EMBEDDINGS = [
    {"model": "m", "input": ["a", LONG]} | OPTIONS,
    {"input": [[1, "a"], [2]], "normalize": False},
    {"content": LONG, "prompt": "[SEP] é", "truncate": True},
]
RERANKINGS = [
    {"model": "tiny", "query": "a", "documents": [LONG, {"text": "b"}], "top_n": 1, "return_documents": True},
    {"query": LONG, "texts": ["", "a"], "raw_scores": True, "return_text": True, "truncate": False},
]
REPLY = {
    "data": [{"index": 1, "embedding": [1, 0.5]}, {"index": 0, "embedding": [0, 2]}],
    "usage": {"prompt_tokens": 2},
}

for route in range(5):
    for back_end in range(3):
        for i, body in enumerate(RERANKINGS if route == 4 else EMBEDDINGS):
            seed = f"{route}{back_end}{json.dumps(body)}" + f"\0{json.dumps(REPLY)}" * (back_end == 2)
            Path(sys.argv[1], f"seed-{route}-{back_end}-{i}").write_text(seed)
