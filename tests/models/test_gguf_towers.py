"""Each vision tower in the mmproj that llama.cpp's converter writes, against its checkpoint."""

import shutil

import pytest
import vision
from gguf_files import convert, needs_llama_cpp_files, rewritten
from hub.conftest import cache, hub  # noqa: F401
from hub.machines import Machines
from support import UNEVEN_TENSOR_SPLIT, assert_same, distance, logits, yoke

pytestmark = [pytest.mark.full, needs_llama_cpp_files]

# An mmproj lacks these settings, so the checkpoints have the published models'.
PROCESSORS = {
    "qwen3_5": {"size": {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}},
    "gemma4": {"max_soft_tokens": 280},
    "gemma4_bidirectional": {"max_soft_tokens": 280},
}
PIXTRAL = vision.TOWERS["pixtral"].config  # the converter numbers the projector's matrices as it does layers
OPTIONS = {
    "idefics3": {"architectures": ["LlamaForCausalLM"]},
    "gemma4": {"tie_word_embeddings": True, "vocab_size": 263},
    "gemma4_bidirectional": {
        "tie_word_embeddings": True,
        "vocab_size": 263,
        "hidden_size_per_layer_input": 0,
    },
    "pixtral": {"senses": PIXTRAL | {"vision_config": PIXTRAL["vision_config"] | {"num_hidden_layers": 3}}},
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Gives a case's folder, and its file. All files share a folder, and most towers fit most models."""
    root, pairs, jobs = tmp_path_factory.mktemp("converted"), {}, []
    for name in vision.TOWERS:
        folder = vision.make(name, root / name, PROCESSORS.get(name, {}), **OPTIONS.get(name, {}))
        pairs[name] = folder, root / f"{name}-F32.gguf"
        jobs += [
            (*pairs[name], *["--no-nextn"] * (name == "qwen3_5")),
            (folder, root / f"mmproj-{name}-F32.gguf", "--mmproj"),
        ]
    convert(*jobs)
    return pairs


@pytest.fixture
def question(converted, tmp_path):
    def ask(name):
        tokens = vision.token_ids(converted[name][0], vision.prompt(name))
        images = vision.saved(vision.pictures(name), tmp_path)
        return tokens, "--image", *images, "--max-image-tokens", 70, "--precise"

    return ask


@pytest.mark.parametrize("name", vision.TOWERS)
def test_logits_are_those_of_the_checkpoint(name, converted, question):
    folder, path = converted[name]
    expected = logits(folder, *question(name))
    for split in [], UNEVEN_TENSOR_SPLIT:
        assert distance(logits(path, *question(name), *split), expected) < 1e-3


def test_older_files_have_the_names_of_the_mlp_exchanged(converted, question, tmp_path):
    def exchange(tensor):
        return tensor.name.replace("ffn_up", "*").replace("ffn_down", "ffn_up").replace(
            "*", "ffn_down"
        ), tensor.data

    path = converted["idefics3"][1]
    rewritten(path.with_name(f"mmproj-{path.name}"), tmp_path / "mmproj-model-f16.gguf", exchange)
    assert_same(
        logits(shutil.copy(path, tmp_path), *question("idefics3")), logits(path, *question("idefics3"))
    )


def test_the_tower_of_another_model_is_not_taken(converted, question, tmp_path):
    path = converted["muse_spark"][1]
    tokens, *flags = question("muse_spark")
    asking = [
        "logits",
        shutil.copy(path, tmp_path),
        "--tokens",
        ",".join(map(str, tokens)),
        *flags,
        "--output",
        tmp_path / "out",
    ]
    shutil.copy(path.with_name("mmproj-muse_glimmer-F32.gguf"), tmp_path)
    assert "takes no images" in yoke(*asking, status=1).stderr
    shutil.copy(path.with_name(f"mmproj-{path.name}"), tmp_path / "mmproj-BF16.gguf")
    yoke(*asking)
    shutil.copy(converted["muse_glimmer"][1], tmp_path)  # now it may be either's
    assert "takes no images" in yoke(*asking, status=1).stderr


def test_from_the_hub_and_then_offline(converted, question, hub, cache, tmp_path):  # noqa: F811
    path, asked = converted["pixtral"][1], question("pixtral")
    hub.publish(
        {
            "F32/tiny-F32.gguf": path.read_bytes(),
            "mmproj-F16.gguf": path.with_name(f"mmproj-{path.name}").read_bytes(),
        }
    )
    machines, expected = Machines(tmp_path / "machines", 2), logits(path, *asked)
    for env in {}, {"HF_HUB_OFFLINE": "1"}:
        assert_same(machines.logits(hub.model, *asked, "--pipeline", env=env), expected)
