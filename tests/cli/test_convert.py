import json
import re
import resource
import shutil
import signal
import subprocess

import mlx_reference as mlx
import numpy as np
import pytest
import tiny
from drafting import decoder_in
from hosts import eventually
from support import YOKE, assert_same, distance, logits, yoke, yoke_json

FORMATS = {
    "nvfp4": ["--q-mode", "nvfp4"],
    "mxfp4": ["--q-mode", "mxfp4"],
    "mxfp8": ["--q-mode", "mxfp8"],
    **{f"affine{bits}": ["--q-bits", bits] for bits in (2, 3, 4, 5, 6, 8)},
}


@pytest.fixture
def convert(tmp_path):
    def converted(source, *flags, name="converted", **options):
        yoke("convert", "--hf-path", source, "--mlx-path", tmp_path / name, *flags, **options)
        return tmp_path / name

    return converted


def assert_mlx_agrees(folder):
    assert distance(logits(folder, mlx.TOKENS, "--precise"), mlx.reference_logits(folder)) < 1e-3


def layout(folder):
    import mlx.core as mx

    return {
        name: (data.dtype, data.shape) for name, data in mx.load(str(folder / "model.safetensors")).items()
    }


@pytest.mark.parametrize("format", FORMATS)
def test_mlx_lm_loads_every_format(tiny_model, convert, format):
    source = tiny_model("llama_llama3", aligned=True, dtype="bfloat16")
    folder = convert(source, "-q", *FORMATS[format])
    assert_mlx_agrees(folder)
    if format != "nvfp4":  # which gets a tensor scale while loading
        assert np.array_equal(logits(folder, mlx.TOKENS), logits(source, mlx.TOKENS, "--quantize", format))


@pytest.mark.parametrize("format", ["affine4", "nvfp4", "mxfp4"])
def test_we_come_closer_to_the_floats_than_mlx_lm(tiny_model, convert, tmp_path, format):
    source = tiny_model("llama_llama3", aligned=True)
    theirs = mlx.convert(
        source, tmp_path / "theirs", mode=format.removesuffix("4") if "aff" in format else format
    )
    ours = convert(source, "-q", *FORMATS[format])
    assert layout(ours) == layout(theirs)

    def error(folder):
        from safetensors.numpy import load_file

        back = load_file(convert(folder, "-d", name=f"{folder.name}-back") / "model.safetensors")
        return sum(
            ((back[name] - data) ** 2).sum() for name, data in load_file(source / "model.safetensors").items()
        )

    assert error(ours) < error(theirs)


@pytest.mark.parametrize("name", [*mlx.FAMILIES, "qwen3_5_text", "qwen3_5_moe_text"])
@pytest.mark.full
def test_mlx_lm_loads_every_family(tiny_model, convert, name):
    source = tiny_model(name, aligned=True)
    assert distance(mlx.reference_logits(convert(source)), tiny.reference_logits(source, mlx.TOKENS)) < 1e-3
    for format in ["nvfp4", "affine4"]:
        assert_mlx_agrees(convert(source, "-q", *FORMATS[format], name=format))


@pytest.mark.parametrize("name", mlx.LATER_FAMILIES)
@pytest.mark.full
def test_mlx_lm_loads_the_later_families_and_quantises_them_for_us(convert, tmp_path, name):
    source = tiny.make(name, tmp_path / "source", aligned=True, **mlx.LATER_FAMILIES[name])
    floats = convert(source)
    assert distance(mlx.reference_logits(floats), tiny.reference_logits(source, mlx.TOKENS)) < 1e-3
    assert_mlx_agrees(convert(source, "-q", name="ours"))
    assert_mlx_agrees(mlx.convert(floats, tmp_path / "theirs", bits=4, group_size=32))


@pytest.mark.parametrize("name", ["glm5_next", "deepseek_v4", "deepseek_v41", "qwen4_exp"])
def test_families_that_mlx_lm_lacks_convert_without_a_change(tiny_model, convert, name):
    source = tiny_model(name)
    assert_same(logits(convert(source), mlx.TOKENS), logits(source, mlx.TOKENS))


@pytest.mark.parametrize("name", tiny.PREDICTING)
def test_the_mtp_layer_is_kept(tiny_model, convert, tmp_path, name):
    source, decode = tiny_model(name, predicts=True), decoder_in(tmp_path)
    folder = convert(source)
    trials = [decode(model, "nyy" * 6, speculate="mtp", most=2, precise=True) for model in (source, folder)]
    assert trials[0].guesses == trials[1].guesses and trials[0].accepted


@pytest.mark.parametrize(("name", "lost"), [("qwen3_5_text", "mtp.fc"), ("deepseek_v3", "eh_proj")])
def test_an_mtp_layer_that_cannot_be_used_is_named(tiny_model, tmp_path, name, lost):
    from safetensors.numpy import load_file, save_file

    source = shutil.copytree(tiny_model(name, text=True, predicts=True), tmp_path / "source")
    weights = load_file(source / "model.safetensors")
    save_file({key: weights[key] for key in weights if lost not in key}, source / "model.safetensors")

    def messages(model, output):
        converted = yoke("convert", "--hf-path", model, "--mlx-path", tmp_path / output)
        return converted.stderr, yoke("generate", "--model", model, "--prompt", "a", "--max-tokens", 2).stderr

    assert all(re.search(f"the MTP layer is left out: .*{lost}", text) for text in messages(source, "first"))
    assert not any("MTP" in text for text in messages(tmp_path / "first", "second"))


@pytest.mark.parametrize("name", ["qwen3_5_text", "deepseek_v3"])
@pytest.mark.full
def test_mlx_lm_passes_over_the_mtp_layer(tiny_model, convert, tmp_path, name):
    folder = convert(tiny_model(name, aligned=True, predicts=True), "-q")
    assert_mlx_agrees(folder)
    assert decoder_in(tmp_path)(folder, "y" * 9, 2, split="tensor", speculate="mtp", most=2).accepted


@pytest.mark.parametrize("name", ["qwen3_5", "muse_spark", "deepseek_v3"])
def test_what_mlx_lm_converted_converts_again(tiny_model, convert, tmp_path, name):
    assert_mlx_agrees(convert(mlx.convert(tiny_model(name, aligned=True), tmp_path / "theirs"), "-q"))


def test_recipes_give_bits_as_mlx_lm_does(tiny_model, convert, tmp_path):
    from mlx_lm.convert import convert as their_convert

    source = tiny_model("llama", text=True, aligned=True, num_hidden_layers=17)
    their_convert(str(source), tmp_path / "theirs", True, 32, quant_predicate="mixed_3_6")
    ours = convert(source, "-q", "--q-group-size", 32, "--quant-predicate", "mixed_3_6")
    assert layout(ours) == layout(tmp_path / "theirs")
    assert_mlx_agrees(ours)


def test_muse_stays_in_a_form_that_mlx_lm_can_run(tiny_model, convert):
    folder = convert(tiny_model("muse_spark", aligned=True), "-q", "--quant-predicate", "mixed_4_6")
    assert "lm_head.scales" not in layout(folder)
    assert_mlx_agrees(folder)


def test_exceptions_and_the_type_of_floats(tiny_model, convert):
    flags = ["-q", "--quantize-except", "lm_head,layers.0.mlp=affine8g32", "--dtype", "float16"]
    folder = convert(tiny_model("llama_llama3", aligned=True), *flags)
    tensors = {name: (str(dtype), shape) for name, (dtype, shape) in layout(folder).items()}
    assert tensors["lm_head.weight"] == ("mlx.core.float16", (67, 128))
    assert tensors["model.layers.0.mlp.up_proj.scales"] == ("mlx.core.float16", (384, 4))
    assert_mlx_agrees(folder)


@pytest.mark.parametrize("name", ["llama_llama3", "qwen3_moe", "muse_spark"])
def test_modelopts_dialect_keeps_the_tensor_scale(tiny_model, convert, name):
    source = tiny_model(name, aligned=True)
    folder = convert(source, "-q", "--q-mode", "nvfp4", "--dialect", "modelopt")
    assert tiny.read_config(folder)["quantization_config"]["quant_algo"] == "NVFP4"
    while_loading = ["--quantize", "nvfp4", "--quantize-except", "embed_tokens,lm_head"]
    assert np.array_equal(logits(folder, tiny.TOKENS), logits(source, tiny.TOKENS, *while_loading))


def test_both_generate_from_the_result(tiny_model, convert):
    import mlx_lm

    folder = convert(tiny_model("llama", text=True, aligned=True), "-q")
    model, tokenizer = mlx_lm.load(str(folder))
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)
    theirs = [step.token for step in mlx_lm.stream_generate(model, tokenizer, prompt, max_tokens=8)]
    assert yoke_json("generate", "--model", folder, "-p", "Hi", "-m", 8, "--precise")["tokens"] == theirs


def test_a_folder_that_exists_is_left_alone(tiny_model, convert):
    folder = convert(tiny_model("llama"))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    convert(tiny_model("qwen3_moe"), status=1)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_full_disk_leaves_nothing(tiny_model, tmp_path):
    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    command = [YOKE, "convert", "--hf-path", tiny_model("llama"), "--mlx-path", tmp_path / "converted"]
    done = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True)
    assert done.returncode == 1 and "model.safetensors" in done.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interruption_leaves_no_seeming_model(real_model, tiny_model, tmp_path, number):
    job = subprocess.Popen(
        [YOKE, "convert", "--hf-path", real_model, "--mlx-path", tmp_path / "converted", "-q"]
    )
    eventually(lambda: list(tmp_path.glob("*/*model.safetensors*")))
    job.send_signal(number)
    assert job.wait(60) != 0
    assert not (tmp_path / "converted").exists() and not list(tmp_path.glob("*/config.json"))
    assert number == signal.SIGKILL or list(tmp_path.iterdir()) == []
    yoke("convert", "--hf-path", tiny_model("llama"), "--mlx-path", tmp_path / "next")
    assert list(tmp_path.iterdir()) == [tmp_path / "next"]


def test_the_index_lists_every_tensor(tiny_model, convert):
    folder = convert(tiny_model("qwen3_moe", aligned=True), "-q")
    assert (
        json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].keys()
        == layout(folder).keys()
    )


def test_transformers_finds_all_that_it_saved(tiny_copy, convert):
    from transformers import AutoTokenizer

    source = tiny_copy("llama", text=True)
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = {"default": tiny.TEMPLATE, "tool_use": "Tools! " + tiny.TEMPLATE}
    tokenizer.save_pretrained(source)
    (source / "preprocessor_config.json").write_text("{}")
    folder = convert(source)
    assert AutoTokenizer.from_pretrained(folder).chat_template == tokenizer.chat_template
    assert {path.relative_to(source) for path in source.rglob("*")} <= {
        path.relative_to(folder) for path in folder.rglob("*")
    }


def weights_bytes(model, *flags):
    done = yoke("generate", "--model", model, "--prompt", "a", "-m", 1, "--json", *flags)
    return json.loads(done.stdout)["ranks"][0]["weights_bytes"], done.stderr


@pytest.mark.parametrize("stored", ["affine8", "mxfp8"])
def test_what_is_wider_than_asked_is_quantised_again(tiny_model, convert, stored):
    wide = convert(
        tiny_model("llama", aligned=True, text=True, vocab_size=288), "-q", *FORMATS[stored], name="wide"
    )
    narrow = convert(wide, "-q", name="narrow")
    assert tiny.read_config(narrow)["quantization"]["bits"] == 4
    assert_mlx_agrees(narrow)
    assert np.array_equal(logits(wide, mlx.TOKENS, "--quantize", "affine4"), logits(narrow, mlx.TOKENS))
    size, said = weights_bytes(wide, "--quantize", "affine4")
    assert size < 0.7 * weights_bytes(wide)[0] and "nothing is quantised" not in said

    assert "nothing is quantised" in weights_bytes(narrow, "--quantize", "nvfp4")[1]
    done = yoke("convert", "--hf-path", narrow, "--mlx-path", narrow.with_name("same"), "-q", "--q-bits", 8)
    assert "nothing is quantised" in done.stderr
