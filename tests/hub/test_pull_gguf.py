"""GGUF files from the hub and from rank 0, of which each rank gets only its ranges."""

import pytest
import tiny
from gguf_files import write_llama
from hub.machines import Machines
from support import assert_same, logits, yoke, yoke_json

TOKENS = tiny.TOKENS[:9]
TENSOR = ["--split", "tensor", "--shares", "1,1,1"]
OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    write_llama(folder / "tiny-Q4_K_M.gguf", ["Q4_K", "Q6_K", "NVFP4"])
    write_llama(
        folder / "UD-IQ2_S" / "tiny-UD-IQ2_S.gguf",
        ["IQ2_S", "Q5_0"],
        split_max_tensors=12,
        small_first_shard=True,
    )
    return folder


@pytest.fixture
def published(folder, hub, cache):
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.gguf")}
    hub.publish(files | {"imatrix.gguf": b"not needed", "config.json": b"{}"})
    return files


@pytest.mark.parametrize(("variant", "local"), [("", "tiny-Q4_K_M.gguf"), (":ud-iq2_s", "UD-IQ2_S")])
def test_each_rank_fetches_its_ranges_and_runs_offline(hub, published, folder, tmp_path, variant, local):
    machines, expected = (
        Machines(tmp_path / "machines", 3),
        logits(folder / local, TOKENS, "--ranks", 3, *TENSOR),
    )
    assert_same(machines.logits(hub.model + variant, TOKENS, *TENSOR), expected)
    size = sum(len(data) for name, data in published.items() if name.startswith(local))
    assert hub.sent < 1.2 * size and all(machines.stored(rank) < 0.55 * size for rank in range(3))
    assert_same(machines.logits(hub.model + variant, TOKENS, *TENSOR, env=OFFLINE), expected)


def test_two_variants_are_kept_side_by_side(hub, published, folder, tmp_path):
    machines = Machines(tmp_path / "machines", 3)
    for variant in "Q4_K_M", "IQ2_S":
        machines.pull("--model", f"{hub.model}:{variant}", *TENSOR)
    for variant, local in ("Q4_K_M", "tiny-Q4_K_M.gguf"), ("IQ2_S", "UD-IQ2_S"):
        offline = machines.logits(f"{hub.model}:{variant}", TOKENS, *TENSOR, env=OFFLINE)
        assert_same(offline, logits(folder / local, TOKENS, "--ranks", 3, *TENSOR))


def test_one_machine_by_an_id_or_an_address(hub, published, folder, cache):
    expected = logits(folder, TOKENS)
    assert (
        yoke_json("tokenize", "--model", hub.model, "-p", "ab")["tokens"] == [260, 261] and hub.sent < 50000
    )
    page = f"https://huggingface.co/{hub.model}/blob/main/tiny-Q4_K_M.gguf?download=true"
    for name in hub.model, f"hf.co/{hub.model}:Q4_K_M", page, f"{hub.model}@main:tiny-Q4_K_M.gguf":
        assert_same(logits(name, TOKENS), expected)
    assert [path.name for path in cache.rglob("*.gguf")] == ["tiny-Q4_K_M.gguf"]
    assert_same(logits(hub.model, TOKENS, env=OFFLINE), expected)
    refusal = yoke("generate", "--model", f"{hub.model}:Q5_K_M", status=1).stderr
    assert "has no GGUF file for 'Q5_K_M'; it has" in refusal and "tiny-Q4_K_M.gguf" in refusal


def test_a_draft_model_is_fetched_whole(hub, published, folder):
    reply = yoke_json("generate", folder, "-m", 20, "--draft-model", f"{hub.model}:Q4_K_M", "--always-guess")
    assert reply["speculation"]["acceptance_rate"] > 0.7


def test_a_missing_part_is_named(hub, published):
    hub.publish({name: data for name, data in published.items() if "00002-of" not in name})
    assert "00002-of" in yoke("generate", "--model", f"{hub.model}:IQ2_S", status=1).stderr


def test_rank_0_streams_a_file_that_only_it_has(folder, tmp_path):
    machines = Machines(tmp_path, 3)
    (machines.places[0] / "model.gguf").symlink_to(folder / "tiny-Q4_K_M.gguf")
    assert_same(machines.logits("model.gguf", TOKENS, *TENSOR), logits(folder, TOKENS, "--ranks", 3, *TENSOR))
    assert machines.files(2, "*.pack")
    machines.yoke("pull", "--remove", "model.gguf")
    assert not machines.files(2, "*.pack")
