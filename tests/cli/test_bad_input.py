"""What is wrong ends with exit 1, a message that names the cause, and no output."""

import json
import random
import struct

import numpy as np
import pytest
import tiny
from hosts import NOWHERE, two_hosts  # noqa: F401
from safetensors.numpy import load_file, save_file
from support import SHARED, logits, needs_shared, yoke

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 269060552\n"
MATRIX = "model.layers.5.mlp.up_proj.weight"


def refusal(model, *flags, tokens="1,2,3", program=yoke):
    output = model.parent / "refused.safetensors"
    done = program("logits", "--model", model, "--tokens", tokens, "--output", output, *flags, status=1)
    assert done.stdout == "" and not list(model.parent.glob("*refused.safetensors*"))
    return done.stderr


def edit_tensors(model, changes):
    """A value of None removes its tensor."""
    path = model / "model.safetensors"
    save_file({name: data for name, data in (load_file(path) | changes).items() if data is not None}, path)


@pytest.fixture
def model(tiny_copy):
    return tiny_copy("llama")


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kept", [0, 5, 200, -1])
def test_a_cut_off_file(model, kept, ranks):
    path = model / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    message = refusal(model, "--ranks", ranks)
    assert str(path) in message and "cut off" in message


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_git_lfs_pointer(model, name):
    (model / name).write_text(POINTER)
    message = refusal(model)
    assert name in message and "Git LFS" in message


def test_a_missing_shard(tmp_path):
    model = tiny.make("llama", tmp_path / "model", save={"max_shard_size": "300KB"})
    shard = sorted(model.glob("*.safetensors"))[1]
    shard.unlink()
    assert shard.name in refusal(model)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        (MATRIX, None, "missing"),
        ("model.norm.weight", None, "missing"),
        (MATRIX, np.zeros((78, 101), np.float32), "[78, 101]"),
        ("model.norm.weight", np.zeros(79, np.float32), "[79]"),
        (MATRIX, np.zeros((101, 78), np.int64), "I64"),
        ("model.layers.5.mlp.up_proj.bias", np.zeros(101, np.float32), "no place"),
    ],
)
def test_a_wrong_tensor(model, name, data, cause):
    edit_tensors(model, {name: data})
    message = refusal(model, "--ranks", 2)
    assert name.removeprefix("model.") in message and cause in message


def test_a_followers_failure_names_its_rank(tiny_copy):
    model = tiny_copy("llama", aligned=True)
    edit_tensors(model, {MATRIX: np.full((384, 128), np.nan, np.float32)})
    message = refusal(model, "--ranks", 2, "--quantize", "nvfp4")
    assert "rank 1" in message and "layers.5.mlp.up_proj" in message and "NaN" in message


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gremlin"}, "gremlin"),
        ({"model_type": ...}, "model_type"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"rope_parameters": ..., "rope_scaling": {"type": "longrope", "short_factor": [1]}}, "short_factor"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 0}}, "factor"),
        ({"hidden_act": "relu"}, "relu"),
        ({"hidden_size": ...}, "[67, 4096] matrix"),
        ({"hidden_size": 0}, "hidden_size"),
        ({"vocab_size": -5}, "vocab_size"),
        ({"num_hidden_layers": 1e9}, "num_hidden_layers"),
        ({"num_attention_heads": "six"}, "num_attention_heads"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"head_dim": 21}, "head_dim"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_a_wrong_config(model, changes, cause):
    tiny.edit_config(model, **changes)
    message = refusal(model)
    assert "config.json" in message and cause in message


@pytest.mark.parametrize(
    ("patterns", "cause"),
    [
        (["re:(((a{255}){255}){255}){255}"], "too large"),
        (["re:" + "(" * 4000], "nested"),
        (["re:(.*)*\\d$"], "match limit"),
        (["*" * 5000], "limit of 4096 bytes"),
        ([""] * 70000, "limit of 65536 patterns"),
    ],
)
def test_patterns_of_modules_are_bounded(model, patterns, cause):
    tiny.edit_config(model, quantization_config={"quant_method": "fp8", "ignore": patterns})
    assert cause in refusal(model, "--random-weights")


def test_a_header_beyond_the_limit(model):
    (model / "model.safetensors").write_bytes(struct.pack("<Q", 101 << 20) + b"{}")
    assert "larger than the limit" in refusal(model)


def test_a_config_that_is_not_json(model):
    (model / "config.json").write_text('{\n"hidden_size": 78,\n}')
    message = refusal(model)
    assert "config.json" in message and "line 3" in message


def test_a_folder_that_is_no_model(tmp_path):
    assert "nowhere" in refusal(tmp_path / "nowhere")
    (tmp_path / "empty").mkdir()
    assert "config.json" in refusal(tmp_path / "empty")


def test_a_prompt_beyond_the_context(tiny_copy):
    model = tiny_copy("llama", text=True)
    assert "513 tokens" in refusal(model, tokens=",".join(["1"] * 513))
    message = yoke("generate", "--model", model, "-p", "x" * 600, "--ranks", 2, status=1).stderr
    assert "603 tokens" in message and "context of 512" in message


def test_a_token_beyond_the_vocabulary(model):
    assert "token 67" in refusal(model, tokens="1,67")


def test_too_little_memory(model):
    assert "does not fit" in refusal(model, "--memory-limit", "500KB")


def test_an_unreachable_host(two_hosts, model):  # noqa: F811
    assert NOWHERE in refusal(model, "--hosts", f"localhost,{NOWHERE}", program=two_hosts.yoke)
    two_hosts.assert_idle()


def test_files_as_windows_saves_them(model, tmp_path):
    expected = logits(model, [1, 2, 3])
    hostfile = tmp_path / "hosts.json"
    hostfile.write_text(json.dumps([{"ssh": "localhost", "ips": ["127.0.0.1"]}] * 2, indent=2))
    for path in [model / "config.json", model / "generation_config.json", hostfile]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert np.array_equal(logits(model, [1, 2, 3], "--hostfile", hostfile), expected)


@pytest.mark.parametrize("name", ["muse_spark", "qwen3_5_moe", "deepseek_v3", "mistral3"])
@pytest.mark.full
def test_no_config_value_ends_in_a_crash(tiny_copy, name):
    model, chance = tiny_copy(name), random.Random(name)
    original = (model / "config.json").read_text()
    for _ in range(150):
        config = json.loads(original)
        text = config.get("text_config", config)
        place = chance.choice([text, text, text, text["rope_parameters"]])
        place[chance.choice(sorted(place))] = chance.choice(
            [0, 1, 3, -1, 0.5, 2**31, 1e300, None, "", [], [1], {}]
        )
        (model / "config.json").write_text(json.dumps(config))
        flags = ["-p", 3, "-g", 1, "-n", 1, *chance.choice([[], ["--random-weights"]])]
        done = yoke("benchmark", "--model", model, *flags, status=None)
        assert done.returncode == 0 or (done.returncode == 1 and "yoke: " in done.stderr), config


def test_no_header_ends_in_a_crash(model):
    path, chance = model / "model.safetensors", random.Random(1)
    original = path.read_bytes()
    (size,) = struct.unpack("<Q", original[:8])
    for _ in range(100):
        header = json.loads(original[8 : 8 + size])
        values = [None, -1, "F16", [], [0, 0], [2**62, 2**62], [-1, 8], [8, 4], [1] * 40, [0, 2**63 - 1]]
        header[MATRIX][chance.choice(["dtype", "shape", "data_offsets"])] = chance.choice(values)
        text = json.dumps(header).encode()
        path.write_bytes(struct.pack("<Q", len(text)) + text + original[8 + size :])
        assert "model.safetensors" in refusal(model)


@needs_shared
def test_published_configs_are_understood(tmp_path):
    for path in SHARED.glob("configs/*.json"):
        (tmp_path / "config.json").write_bytes(path.read_bytes())
        message = refusal(tmp_path, "--random-weights", "--memory-limit", "100MB")
        assert "does not fit" in message, path.name


def test_an_output_replaces_only_a_file_of_its_own_kind(tiny_copy, tmp_path):
    model = tiny_copy("llama")
    weights = (model / "model.safetensors").read_bytes()
    for words in (["logits", "--tokens", 1, "--output"], ["benchmark", "-p", 2, "-g", 2, "-n", 1, "--trace"]):
        for _ in range(2):
            yoke(*words, tmp_path / words[0], "--model", model)
        yoke(*words, model / "model.safetensors", "--model", model, status=1)
        assert (model / "model.safetensors").read_bytes() == weights
