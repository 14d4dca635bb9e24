"""What the tests of models share: the drivers, the inputs, and ways to alter a model's files."""

import json
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np

RECORDED = Path(__file__).parent / "oracle" / "log_probs.json"
ARCHITECTURES = ["llama", "qwen2", "qwen3", "qwen35", "qwen35moe", "smollm3", "granite", "granitemoe"]
ARCHITECTURES += ["qwen3moe", "gemma3", "gemma4", "gemma4-moe", "gemma4-e", "gpt-oss", "mistral3", "muse-glimmer"]
CONVERTIBLE = [*ARCHITECTURES, "smollm3-yarn", "granite-yarn", "granite-linear"]
TINY_MODELS = [
    *CONVERTIBLE,
    "smollm3-gelu",
    "granite-mscale",
    "qwen3moe-unnormalised",
    "gemma3-scalar",
    "mistral-sliding",
]

# More than two pages of tokens, with no pattern that a model could lean on.
TINY_TOKENS = [(i * i * 31 + i * 97 + 5) % 419 for i in range(140)]
SMOL_TEXT = (
    "<|im_start|>user\nWhich is longer, the Rhine (1,233 km) or the Loire?<|im_end|>\n<|im_start|>assistant\n"
    "The Rhine is longer. It rises in Switzerland and reaches the North Sea in the Netherlands.<|im_end|>\n"
)


def log_probs(build, model, rows, **settings):
    """For each row of token ids, the log probability of each token after the first."""
    command = [build / "tests" / "logprobs", model, *(f"{key}={value}" for key, value in settings.items())]
    text = "".join(" ".join(map(str, row)) + "\n" for row in rows)
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return np.array([line.split() for line in done.stdout.splitlines()], float)


def run_model_info(build, model, env=None):
    command = [build / "tests" / "model_info", model]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", env=env, timeout=60)


def model_info(build, model, env=None):
    done = run_model_info(build, model, env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def refusal(build, model, env=None):
    done = run_model_info(build, model, env)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stderr


def edit_json(path, **changes):
    """A change to None takes the key out."""
    value = (json.loads(path.read_text()) if path.exists() else {}) | changes
    path.unlink(missing_ok=True)
    path.write_text(json.dumps({key: item for key, item in value.items() if item is not None}))


def linked_copy(source, folder):
    """A copy of a model's folder in which files can be replaced, though not written to."""
    return shutil.copytree(source, folder, copy_function=lambda old, new: Path(new).symlink_to(Path(old).resolve()))


def read_folder(folder):
    """The tensors of all its safetensors, as f32."""
    tensors = {}
    for path in sorted(folder.glob("*.safetensors")):
        raw = path.read_bytes()
        start = 8 + int.from_bytes(raw[:8], "little")
        for name, entry in json.loads(raw[8:start]).items():
            if name != "__metadata__":
                data = raw[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]]
                values = np.frombuffer(data, {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}[entry["dtype"]])
                if entry["dtype"] == "BF16":
                    values = (values.astype(np.uint32) << 16).view(np.float32)
                tensors[name] = values.astype(np.float32).reshape(entry["shape"])
    return tensors


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rewrite_gguf(source, target, keys=None, edit_tensors=None, **writer_options):
    """Copies a GGUF with the gguf package. A key set to None goes; tensors are a dict of name: (array, type)."""
    reader = gguf.GGUFReader(source)
    fields = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    fields |= keys or {}
    writer = gguf.GGUFWriter(target, fields.pop("general.architecture"), **writer_options)
    for name, value in fields.items():
        if type(value) is int and 0 <= value < 2**32:  # llama.cpp insists on this type
            writer.add_uint32(name, value)
        elif value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    tensors = {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}
    if edit_tensors:
        edit_tensors(tensors)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    finish_gguf(writer)
    return target
