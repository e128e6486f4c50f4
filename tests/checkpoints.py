"""Checkpoints with random parameters, as transformers saves them, also where PyTorch is not installed.

Without PyTorch, a checkpoint is rebuilt from a recording of what transformers wrote: its text and headers,
and for each tensor the range of the seeded parameter that it holds. To add recordings, run this file in the
environment of `make test-all`, with their descriptions as arguments.
"""

import functools
import json
import lzma
import shlex
import sys
import tempfile
import zlib
from importlib.util import find_spec
from pathlib import Path

import numpy as np

RECORDINGS = Path(__file__).parent / "models" / "checkpoints.json.xz"
GAINS = ("layer_scalar", "std_scale", "router.scale", "per_expert_scale")


def random_values(name, shape):
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if len(shape) > 1:
        return values * shape[-1] ** -0.5
    return values * 0.3 + ("norm" in name or name.endswith(GAINS))


def parameter(description, name, shape):
    if name.endswith("tid2eid"):
        experts = description["settings"]["n_routed_experts"]
        return np.argsort(random_values(name, (shape[0], experts)))[:, : shape[1]].astype(np.int64)
    values = np.array(random_values(name, shape), np.float32)
    if name.endswith(("put_min", "put_max")):  # of Gemma's clipped linears
        return np.array(values + (1.5 if name.endswith("max") else -1.5))
    # mlx-lm rounds some gains to BF16.
    return np.round(values * 32) / 32 if description["aligned"] and "norm" in name else values


def stored_bytes(description, name, shape, is_embedding):
    values = parameter(description, name, shape)
    if values.dtype == np.int64:
        return values.tobytes()
    values = values * np.float32(description["loudness"] if is_embedding else 1)
    if description["dtype"] != "bfloat16":
        return values.astype(description["dtype"]).tobytes()
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).tobytes()


def save_with_transformers(description, folder):
    """Returns each parameter's name and shape, and whether it is the embedding."""
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(description["kind"], **description["settings"])
    model = getattr(transformers, description["class"]).from_config(config)
    embedding, parameters = model.get_input_embeddings().weight, []
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if not tensor.is_floating_point() and not name.endswith("tid2eid"):
                continue  # the constants of a hash
            tensor.copy_(torch.from_numpy(parameter(description, name, tensor.shape)))
            parameters.append((name, tuple(tensor.shape), tensor.data_ptr() == embedding.data_ptr()))
        embedding.mul_(description["loudness"])
    model.to(getattr(torch, description["dtype"])).save_pretrained(folder, **description["save"])
    return parameters


def record_file(path, sources):
    """Its pieces: Latin-1 text, or a parameter with a range of its bytes."""
    data = path.read_bytes()
    if path.suffix != ".safetensors":
        return [data.decode("latin-1")]
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = [tensor for name, tensor in json.loads(data[8:start]).items() if name != "__metadata__"]
    pieces = [data[:start].decode("latin-1")]
    for first, end in sorted(tensor["data_offsets"] for tensor in tensors):
        tensor = data[start + first : start + end]
        source = next((source for source, whole in sources.items() if tensor in whole), None)
        pieces.append(
            [source, sources[source].index(tensor), len(tensor)] if source else tensor.decode("latin-1")
        )
    return pieces


def record(key):
    with tempfile.TemporaryDirectory() as folder:
        parameters = save_with_transformers(json.loads(key), folder)
        sources = {source: stored_bytes(json.loads(key), *source) for source in parameters}
        return {path.name: record_file(path, sources) for path in sorted(Path(folder).iterdir())}


@functools.cache
def recordings():
    return json.loads(lzma.decompress(RECORDINGS.read_bytes()))


def rebuild(key, folder):
    assert key in recordings(), f"record it: .venv-all/bin/python tests/checkpoints.py {shlex.quote(key)}"
    source_bytes = functools.cache(functools.partial(stored_bytes, json.loads(key)))

    def piece_bytes(piece):
        if isinstance(piece, str):
            return piece.encode("latin-1")
        (name, shape, is_embedding), start, size = piece
        return source_bytes(name, tuple(shape), is_embedding)[start : start + size]

    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, pieces in recordings()[key].items():
        (Path(folder) / name).write_bytes(b"".join(map(piece_bytes, pieces)))


def save(description, folder):
    key = json.dumps(description, sort_keys=True)
    if find_spec("torch"):
        save_with_transformers(json.loads(key), folder)
    else:
        rebuild(key, folder)


if __name__ == "__main__":
    recorded = {key: record(key) for key in sorted({*recordings(), *sys.argv[1:]})}
    RECORDINGS.write_bytes(lzma.compress(json.dumps(recorded).encode()))
