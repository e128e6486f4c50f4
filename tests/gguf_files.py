"""GGUF files, as the `gguf` package, llama.cpp's converter and llama-quantize write them."""

import json
import logging
import multiprocessing
import shutil
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from checkpoints import random_values
from gguf import GGMLQuantizationType as Type
from support import ROOT, run

LLAMA_CPP = Path(sys.prefix) / "share" / "llama.cpp"
needs_llama_cpp_files = pytest.mark.skipif(
    not LLAMA_CPP.is_dir(), reason="needs llama.cpp's converter, which `make test-all` installs"
)

LEGACY = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", "NVFP4"]
SUPERBLOCKS = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S"]
SUPERBLOCKS += ["IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"]
# Where a block has F16s, if that is not its first bytes.
HALVES = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208]} | dict.fromkeys(
    ["Q4_1", "Q5_1", "Q4_K", "Q5_K"], (0, 2)
)
TEMPLATE = "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}<assistant>"


def program(name):
    path = shutil.which(name, path=ROOT / ".ggml/bin") or shutil.which(name)
    return path or pytest.skip(f"needs {name}")


def random_blocks(kind, name, shape):
    """Every bit is random but for the scales' sizes, which make the matrix keep its input's."""
    items, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    random = np.random.RandomState(len(name) + sum(name.encode()))
    blocks = random.randint(0, 256, (np.prod(shape) // items, size), np.uint8)
    if kind.endswith("FP4"):
        low, high = {"MXFP4": (120, 123), "NVFP4": (0, 20)}[kind]
        blocks[:, : size - items // 2] = random.randint(low, high, (len(blocks), size - items // 2))
        return blocks.reshape(*shape[:-1], -1)
    units = random.uniform(0.5, 1.5, len(blocks)) * random.choice([-1, 1], len(blocks))
    for _ in range(2):
        halves = units.astype(np.float16)[:, None]
        if kind == "IQ1_M":
            blocks[:, 49::2] = (
                blocks[:, 49::2] & 15 | (halves.view(np.uint16) >> np.arange(0, 16, 4) & 15) << 4
            )
        for place in [] if kind == "IQ1_M" else HALVES.get(kind, [0]):
            blocks[:, place : place + 2] = (halves * np.float16(1 + place % 4)).view(np.uint8)
        units /= gguf.dequantize(blocks, Type[kind]).std() * shape[-1] ** 0.5
    return blocks.reshape(*shape[:-1], -1)


def llama_shapes(layers, hidden, vocabulary):
    shapes = {"token_embd": (vocabulary, hidden), "output": (vocabulary, hidden), "output_norm": (hidden,)}
    own = {
        "attn_q": (768, hidden),
        "attn_k": (384, hidden),
        "attn_v": (384, hidden),
        "attn_output": (hidden, 768),
    }
    own |= {"ffn_gate": (768, hidden), "ffn_up": (768, hidden), "ffn_down": (hidden, 768)}
    own |= {"attn_norm": (hidden,), "ffn_norm": (hidden,)}
    return shapes | {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in own.items()}


def add_byte_tokenizer(writer):
    from tokenizers.pre_tokenizers import ByteLevel

    specials = ["<system>", "<user>", "<assistant>", "<end>", "<start>"]
    tokens = [*sorted(ByteLevel.alphabet()), *specials, "ab", "[PAD262]"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list(tokens)
    writer.add_token_types([1] * 256 + [3] * 5 + [1, 5])
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(260)
    writer.add_eos_token_id(259)
    writer.add_chat_template(TEMPLATE)
    return len(tokens)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_llama(path, kinds=("Q4_K",), layers=3, change=None, **options):
    """Its matrices take the types in turn. `change` gets the writer, and `options` are the writer's."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_block_count(layers)
    writer.add_context_length(4096)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(768)
    writer.add_head_count(6)
    writer.add_head_count_kv(3)
    writer.add_key_length(128)
    writer.add_value_length(128)
    writer.add_layer_norm_rms_eps(1e-3)
    for number, (name, shape) in enumerate(llama_shapes(layers, 256, add_byte_tokenizer(writer)).items()):
        kind = kinds[number % len(kinds)]
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", random_values(name, shape).astype(np.float32))
        else:
            writer.add_tensor(f"{name}.weight", random_blocks(kind, name, shape), raw_dtype=Type[kind])
    if change:
        change(writer)
    finish(writer)
    return Path(path)


def rewritten(source, target, change):
    """`change` gives a tensor's new name and values."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), field.types[0], *field.types[1:])
    for tensor in reader.tensors:
        writer.add_tensor(*change(tensor))
    finish(writer)
    return target


def dequantized(source, target):
    """The same model in F32."""

    def change(tensor):
        kind = tensor.tensor_type
        return tensor.name, tensor.data if kind == Type.I32 else gguf.dequantize(tensor.data, kind)

    return rewritten(source, target, change)


def convert(*jobs):
    """Runs llama.cpp's converter for each folder, file and flags. It has its own `gguf` package."""
    paths = ":".join(map(str, [LLAMA_CPP / "gguf-py", LLAMA_CPP, ROOT / "tests"]))
    run(
        sys.executable,
        __file__,
        json.dumps(jobs, default=str),
        env={"PYTHONPATH": paths, "TQDM_DISABLE": "1"},
        timeout=600,
    )


def convert_here(folder, path, *flags):
    import conversion.llama
    import convert_hf_to_gguf

    settings = conversion.ModelBase.load_hparams(Path(folder), False)
    kind = conversion.get_model_class(conversion.get_model_architecture(settings, conversion.ModelType.TEXT))
    if Path(folder, "tokenizer.json").stat().st_size < 1e5:  # it knows only the published ones
        conversion.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
        kind.set_vocab = conversion.llama.LlamaModel.set_vocab = conversion.TextModel._set_vocab_gpt2
    sys.argv = ["convert", folder, "--outfile", path, "--outtype", "f32", *flags]
    logging.disable(logging.WARNING)
    convert_hf_to_gguf.main()


if __name__ == "__main__":
    import conversion.llama  # noqa: F401 (once for all jobs)
    from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast  # noqa: F401

    failed = []
    for job in json.loads(sys.argv[1]):
        process = multiprocessing.get_context("fork").Process(
            target=convert_here, args=job
        )  # flags change classes
        process.start()
        process.join()
        failed += [job] * bool(process.exitcode)
    assert not failed, failed
