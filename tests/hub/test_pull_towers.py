"""Only rank 0 fetches a vision tower, and a copy without one still runs text offline."""

import json

import pytest
import vision
from hub.machines import Machines
from support import yoke, yoke_json

SPLIT = ["--split", "tensor", "--shares", "1,1"]
QUESTION = ["generate", "-p", "What?", "-m", 12, *SPLIT]
OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.fixture
def model(vision_model, hub, cache):
    folder = vision_model("qwen3_5", max_position_embeddings=4096)
    hub.publish({path.name: path.read_bytes() for path in folder.iterdir()})
    return folder


@pytest.fixture
def image(tmp_path):
    return ["--image", *vision.saved(vision.pictures("qwen3_5"), tmp_path)]


def tokens_from(machines, hub, *flags, **options):
    return json.loads(machines.yoke(*QUESTION, "--model", hub.model, "--json", *flags, **options).stdout)[
        "tokens"
    ]


def test_a_pulled_tower_runs_offline(model, hub, image, tmp_path):
    whole, light = Machines(tmp_path / "whole", 2), Machines(tmp_path / "light", 2)
    whole.pull("--model", hub.model, *SPLIT)
    light.pull("--model", hub.model, *SPLIT, "--text-only")
    assert [whole.stored(rank) - light.stored(rank) > 1000 for rank in range(2)] == [True, False]
    expected = yoke_json(*QUESTION, "--model", model, "--ranks", 2, *image)["tokens"]
    assert tokens_from(whole, hub, *image, env=OFFLINE) == expected


@pytest.mark.parametrize("has_config", [True, False], ids=["text only", "as released"])
def test_slices_without_the_tower_run_text_offline_and_get_it_online(model, hub, image, tmp_path, has_config):
    machines = Machines(tmp_path / "machines", 2)
    machines.pull("--model", hub.model, *SPLIT, "--text-only")
    for path in [] if has_config else list(machines.folder.rglob("preprocessor_config.json")):
        path.unlink()
    assert (
        tokens_from(machines, hub, env=OFFLINE)
        == yoke_json(*QUESTION, "--model", model, "--ranks", 2)["tokens"]
    )
    refused = machines.yoke(*QUESTION, "--model", hub.model, *image, env=OFFLINE, status=1)
    assert "the vision tower is left out" in refused.stderr
    assert (
        tokens_from(machines, hub, *image)
        == yoke_json(*QUESTION, "--model", model, "--ranks", 2, *image)["tokens"]
    )


def test_a_converted_model_brings_its_tower(model, hub, image, tmp_path):
    converted = tmp_path / "converted"
    yoke("convert", "--model", hub.model, "--mlx-path", converted)
    hub.publish({path.name: path.read_bytes() for path in converted.iterdir()})
    expected = yoke_json(*QUESTION, "--model", converted, "--ranks", 2, *image)["tokens"]
    assert tokens_from(Machines(tmp_path / "machines", 2), hub, *image) == expected
