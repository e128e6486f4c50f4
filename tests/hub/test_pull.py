"""Each rank gets its slices, from the hub or from rank 0, and they give what whole files do."""

import functools
import hashlib
import json
import os
import pty
import re
import shutil
import struct
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from hub.machines import Machines, streamed_logits
from safetensors.numpy import load_file, save
from serving import serving
from support import UNEVEN_TENSOR_SPLIT, YOKE, assert_same, logits, needs_root, run, tool, yoke, yoke_json

HIDDEN, VOCABULARY = 256, 512
FIRST, SECOND = "model-1.safetensors", "model-2.safetensors"
TOKENS = [3, 1, 4, 1, 5]
PIPELINE, TENSOR = ("--split", "pipeline"), ("--split", "tensor")


def shapes(layers):
    square, gains = (HIDDEN, HIDDEN), (HIDDEN,)
    layer = {"input_layernorm": gains, "post_attention_layernorm": gains}
    layer |= {f"self_attn.{name}_proj": square for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": square for name in ("gate", "up", "down")}
    ends = {"model.embed_tokens": (VOCABULARY, HIDDEN), "model.norm": gains, "lm_head": (VOCABULARY, HIDDEN)}
    every = ends | {f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in every.items()}


@functools.cache
def model_files(layers=4, seed=0, tied=False, empty_tensors=0):
    """A megabyte for each layer, in two files. The second ends with a tensor that no rank needs."""
    chance = np.random.default_rng(seed)
    tensors = {
        name: np.float16(chance.standard_normal(shape, np.float32) * shape[-1] ** -0.5 + (len(shape) == 1))
        for name, shape in (shapes(layers) | {"visual.patches": (20, 1000)}).items()
    }
    if tied:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    places = {name: FIRST if index < len(tensors) // 2 else SECOND for index, name in enumerate(tensors)}
    tensors |= {f"visual.{i}": np.zeros(0, np.float16) for i in range(empty_tensors)}
    config = {"model_type": "llama", "vocab_size": VOCABULARY, "num_hidden_layers": layers}
    config |= {"hidden_size": HIDDEN, "intermediate_size": HIDDEN, "num_attention_heads": 4}
    config |= {"max_position_embeddings": 128, "rms_norm_eps": 1e-5, "tie_word_embeddings": tied}
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": b'{"model": {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []}}',
        "model.safetensors.index.json": json.dumps({"weight_map": places}).encode(),
    } | {
        file: save({name: tensor for name, tensor in tensors.items() if places.get(name, FIRST) == file})
        for file in (FIRST, SECOND)
    }


def write(files, folder):
    folder.mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def size_of(files):
    return sum(map(len, files.values()))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(model_files(), tmp_path_factory.mktemp("whole"))


@pytest.fixture(scope="module")
def expected(folder):
    """The logits of ranks that all have the whole folder."""
    return functools.cache(lambda *flags, ranks=4: logits(folder, TOKENS, "--ranks", ranks, *flags))


@pytest.fixture
def machines(hub, cache, tmp_path):
    hub.publish(model_files())
    return Machines(tmp_path / "machines")


@pytest.fixture
def pair(hub, cache, tmp_path):
    """Starts sooner, for what does not depend on the number of ranks."""
    hub.publish(model_files())
    return Machines(tmp_path / "machines", 2)


def weights(hub):
    """Where each request for weights started. Headers are at the start of a file."""
    return [start for name, start in hub.fetches if name in (FIRST, SECOND) and start > 64]


def refusal(machines, hub, *flags, **env):
    """Without machines there is one rank, which is enough for what rank 0 does before it plans."""
    program = machines.yoke if machines else yoke
    return program("pull", "--model", hub.model, *flags, status=1, env=env).stderr


@pytest.mark.parametrize("split", [PIPELINE, TENSOR], ids=["pipeline", "tensor"])
def test_four_ranks_fetch_the_model_once_and_keep_their_shares(hub, machines, tmp_path, split):
    files = model_files(layers=12)
    hub.publish(files)
    hub.gate, size = "hf_secret", size_of(files)
    flags, env = ("--model", hub.model, "--json", *split), {"HF_TOKEN": hub.gate}
    done = machines.yoke("pull", *flags, env=env)
    assert hub.sent <= 1.1 * size and len(hub.fetches) < 100
    assert all(rank["downloaded_bytes"] > size / 10 for rank in json.loads(done.stdout)["ranks"])
    for rank in range(4):
        assert re.search(rf"the shard of rank {rank} on \S+: (\d+) of \1 MB", done.stderr)
    assert hub.tokens == {False: {"Bearer hf_secret"}, True: {None}}
    assert all(path.stat().st_size < 20_000 for path in machines.folder.glob("*/home/hub/*/blobs/*"))
    assert not list(machines.folder.rglob("*.safetensors"))

    hub.stop()
    whole = logits(write(files, tmp_path / "whole"), TOKENS, "--ranks", 4, *split)
    output = tmp_path / "logits"
    done = machines.yoke("logits", *flags, "--tokens", str(TOKENS)[1:-1], "--output", output)
    assert_same(load_file(output)["logits"], whole)
    for rank, report in enumerate(json.loads(done.stdout)["ranks"]):
        assert machines.stored(rank) <= 1.15 * report["weights_bytes"]


def test_a_run_fetches_what_a_new_plan_adds_and_quantises_as_whole_files_do(hub, machines, expected):
    machines.pull("--model", hub.model, *PIPELINE)
    flags = *TENSOR, "--shares", "3,2,2,1", "--quantize", "nvfp4"
    assert_same(machines.logits(hub.model, TOKENS, *flags), expected(*flags))
    assert hub.sent < 1.95 * size_of(model_files())


def test_a_run_that_cannot_fit_fetches_no_weights(hub, machines):
    done = yoke("logits", "--model", hub.model, "--tokens", 1, "-o", "x", "--memory-limit", "1MB", status=1)
    assert "fit" in done.stderr and weights(hub) == [] and hub.sent < 20_000


def test_a_plan_needs_only_the_headers(hub, pair):
    plan = yoke_json("plan", "--model", hub.model, "--machines", "2xm3-ultra")
    assert plan["from_headers"] and weights(hub) == [] and hub.sent < 20_000
    assert plan["weights_bytes"] == pytest.approx(size_of(model_files()), rel=0.01)


def test_a_lone_rank_ends_with_whole_files_which_then_stream(hub, machines, expected):
    home = machines.places[0] / "home"
    (rank,) = yoke_json("pull", "--model", hub.model, env={"HF_HOME": str(home)})["ranks"]
    (snapshot,) = home.glob("hub/*/snapshots/*")
    assert {path.name: path.read_bytes() for path in snapshot.iterdir()} == model_files()
    assert rank["downloaded_bytes"] <= hub.sent <= 1.01 * size_of(model_files())
    hub.fetches.clear()
    assert_same(machines.logits(hub.model, TOKENS, *TENSOR), expected(*TENSOR))
    assert hub.fetches == []


def test_a_model_can_be_pulled_whole_where_it_cannot_run(hub, machines):
    path = yoke_json("pull", "--model", hub.model, "--whole", "--memory-limit", "1MB")["folder"]
    assert sorted(os.listdir(path)) == sorted(model_files())


def test_a_rank_that_may_not_download_is_served_by_the_others(hub, machines, expected):
    machines.prepare(2, "export HF_HUB_OFFLINE=1")
    ranks = machines.pull("--model", hub.model, *PIPELINE)["ranks"]
    assert ranks[2]["downloaded_bytes"] == 0 < ranks[2]["new_bytes"]
    assert_same(
        machines.logits(hub.model, TOKENS, *PIPELINE, env={"HF_HUB_OFFLINE": "1"}), expected(*PIPELINE)
    )


def test_offline_ranks_make_a_new_plan_from_each_others_slices(hub, machines, expected):
    machines.pull("--model", hub.model, *PIPELINE)
    assert_same(machines.logits(hub.model, TOKENS, *TENSOR, env={"HF_HUB_OFFLINE": "1"}), expected(*TENSOR))
    for rank in range(1, 4):
        shutil.rmtree(machines.places[rank] / "home")
    assert "HF_HUB_OFFLINE forbids" in refusal(machines, hub, *TENSOR, HF_HUB_OFFLINE="1")


def layers_of(done):
    return [rank["weights_bytes"] for rank in json.loads(done.stdout)["ranks"]]


def test_a_start_repeats_the_plan_that_was_pulled(hub, pair, tmp_path):
    hub.publish(model_files(layers=12))
    run = ["logits", "--model", hub.model, "--tokens", 1, "--output", tmp_path / "logits", "--json"]
    pair.pull("--model", hub.model, *PIPELINE, "--shares", "1,5")
    hub.fetches.clear()
    stored = [pair.stored(rank) for rank in range(2)]
    first, second = layers_of(pair.yoke(*run))
    assert second > 2 * first and weights(hub) == [] and pair.stored(1) == stored[1]
    assert layers_of(pair.yoke(*run, env={"HF_HUB_OFFLINE": "1"})) == [first, second]
    replanned = layers_of(pair.yoke(*run, "--replan"))
    assert replanned != [first, second] and weights(hub) == []
    assert layers_of(pair.yoke(*run)) == replanned


def test_one_rank_after_two_downloads_nothing(hub, cache, folder):
    hub.publish(model_files())
    yoke("pull", "--model", hub.model, "--ranks", 2)
    hub.fetches.clear()
    assert_same(logits(hub.model, TOKENS), logits(folder, TOKENS))
    assert weights(hub) == [] and hub.sent < 1.1 * size_of(model_files())


def test_a_mirror_that_cannot_list_files_serves_slices_too(hub, machines, expected):
    hub.faults["tree"] = [404]
    machines.pull("--model", hub.model, *TENSOR)
    assert_same(machines.logits(hub.model, TOKENS, *TENSOR, env={"HF_HUB_OFFLINE": "1"}), expected(*TENSOR))


def test_passing_faults_are_overcome(hub, machines, expected):
    hub.faults |= {FIRST: ["cut", 429, "no ranges", 503] * 2, SECOND: ["no ranges", "cut", "cut", 429] * 2}
    assert_same(machines.logits(hub.model, TOKENS, *TENSOR), expected(*TENSOR))
    assert not any(hub.faults.values())


def test_lasting_faults_are_named_and_a_rerun_resumes(hub, machines, expected):
    for fault, words in [(429, "too many requests"), ("other range", "a mirror or proxy may be altering it")]:
        hub.fault_at = lambda name, start, end, fault=fault: fault if name == SECOND and start > 1e6 else None
        message = refusal(machines, hub, *TENSOR, HF_HUB_DOWNLOAD_TIMEOUT="0.15" if fault == 429 else "30")
        assert re.search(rf"rank \d on \S+: cannot download {SECOND} of {hub.model}: .*{words}", message)
    hub.fault_at, hub.sent = lambda *request: None, 0
    assert_same(machines.logits(hub.model, TOKENS, *TENSOR), expected(*TENSOR))
    assert hub.sent < 0.7 * size_of(model_files())


def test_a_server_without_ranges_is_refused_where_it_would_resend_too_much(hub, machines):
    tensors = {name: np.zeros(shape, "float16") for name, shape in shapes(4).items()}
    files = {"model.safetensors": save(tensors | {"visual.first": np.zeros(17 << 18, "float32")})}
    hub.publish(files | {"config.json": model_files()["config.json"]})
    hub.fault_at = lambda *request: "no ranges"
    assert re.search("ignores range requests.*yoke pull --whole", refusal(machines, hub, *PIPELINE))


def test_one_wrong_bit_from_the_hub_is_found(hub, machines, expected):
    hub.fault_at = lambda name, start, end: "flip" if name == SECOND and end and start <= 1e6 < end else None
    assert f"the slices of {SECOND} of {hub.model} add up to another hash" in refusal(
        machines, hub, *PIPELINE
    )
    hub.fault_at = lambda *request: None
    hub.fetches.clear()
    assert_same(machines.logits(hub.model, TOKENS, *PIPELINE), expected(*PIPELINE))
    assert {name for name, start in hub.fetches} == {SECOND}


def test_a_wrong_header_does_not_stay(hub, machines):
    hub.faults[FIRST] = ["damage"]
    assert f"{FIRST} is not a safetensors file" in refusal(None, hub)
    yoke("pull", "--model", hub.model)


def test_slices_that_were_left_unchecked_are_checked_before_use(hub, machines):
    def fault_at(name, start, end):
        if name == SECOND and end == len(model_files()[SECOND]):  # fetched last, and only for the hash
            return 404
        return "flip" if name == FIRST and end and start <= 1e6 < end else None

    hub.fault_at = fault_at
    assert "HTTP 404" in refusal(machines, hub, *TENSOR)
    hub.fault_at, hub.sent = lambda *request: None, 0
    assert f"the slices of {FIRST}" in refusal(machines, hub, *TENSOR)
    assert hub.sent < 0.02 * size_of(model_files())


def test_damage_on_the_disk_is_noticed_and_mended(hub, machines, expected):
    def damage(rank, cut=False):
        pack = max(machines.files(rank, "*.pack"), key=lambda path: path.stat().st_size)
        data = bytearray(pack.read_bytes())
        data[len(data) // 2] ^= 1
        pack.write_bytes(data[:9000] if cut else data)
        return pack

    machines.pull("--model", hub.model, *TENSOR)
    pack = damage(2)
    message = machines.yoke(
        "logits", "--model", hub.model, "--tokens", 1, "-o", "x", *TENSOR, status=1
    ).stderr
    assert "rank 2" in message and f"{pack} was damaged on the disk" in message
    damage(1), damage(3, cut=True)
    new = [rank["new_bytes"] for rank in machines.pull("--model", hub.model, *TENSOR)["ranks"]]
    assert new[0] == 0 and all(0 < size < 300_000 for size in new[1:])
    assert_same(machines.logits(hub.model, TOKENS, *TENSOR), expected(*TENSOR))


def test_a_gated_model_says_what_to_do_on_any_rank(hub, machines):
    hub.gate = "hf_secret"
    assert "is gated: accept its terms" in refusal(None, hub)
    machines.prepare(0, "export HF_TOKEN=hf_secret")
    assert re.search(r"rank [1-3] on \S+: .* is gated: .* set HF_TOKEN", refusal(machines, hub, *TENSOR))


def test_ranges_reuse_the_address_until_it_expires(hub, pair, expected):
    hub.most_uses = 1
    hub.gate = "hf_secret"
    assert_same(
        pair.logits(hub.model, TOKENS, *TENSOR, env={"HF_TOKEN": hub.gate}), expected(*TENSOR, ranks=2)
    )
    assert max(hub.uses.values()) > 1 and hub.tokens[True] == {None}


def test_the_hub_is_asked_less_often_than_the_storage(hub, pair):
    hub.publish(model_files(layers=24))
    hub.limited_until["resolve"] = time.monotonic() + 2
    assert "rate limit is reached; waiting" in pair.yoke("pull", "--model", hub.model, *TENSOR).stderr
    assert hub.requests["resolve"] < len(hub.fetches) / 2


def test_a_failed_write_is_named_and_a_rerun_resumes(hub, machines, expected):
    machines.prepare(3, "export YOKE_CACHE=$PWD/home/small; ulimit -f 40")
    assert re.search(
        r"rank 3 on \S+: cannot write .*make room", refusal(machines, hub, *PIPELINE, "--backend", "ring")
    )
    assert not machines.files(3, "*.part")
    machines.prepare(3, "export YOKE_CACHE=$PWD/home/small")
    assert_same(machines.logits(hub.model, TOKENS, *PIPELINE), expected(*PIPELINE))


@needs_root
def test_a_disk_that_is_too_small_is_refused_before_any_weights(hub, machines):
    if run("sh", "-c", "unshare --mount true", status=None).returncode != 0:
        pytest.skip("needs the right to make namespaces")
    disk = machines.places[1] / "home"
    disk.mkdir()
    mount = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=400k none "$0" && exec "$@"', disk
    message = run(*mount, *machines.command("pull", "--model", hub.model, *TENSOR), status=1).stderr
    assert re.search(r"rank 1 on \S+: the slices of .* GB free; make room", message) and weights(hub) == []


@pytest.mark.parametrize("name", ["../../../../../out.safetensors", "/tmp/out.safetensors", "a\\..\\b"])
def test_a_name_from_the_hub_cannot_leave_the_cache(hub, machines, tmp_path, name):
    index = json.dumps({"weight_map": {"a": FIRST, "b": name}}).encode()
    hub.publish(model_files() | {"model.safetensors.index.json": index, name: b"x"})
    assert "names a file outside its own folder" in refusal(None, hub)
    assert all(name != fetched for fetched, _ in hub.fetches) and not list(tmp_path.rglob("out.*"))


def test_a_hash_from_the_hub_cannot_leave_the_cache(hub, machines, cache, tmp_path):
    hub.faults[FIRST] = [404]
    refusal(None, hub)
    (listing,) = cache.glob("*/trees/*.json")
    listing.write_text(re.sub(r'(?<="lfs_sha256": ")\w+', "../../../../out.", listing.read_text()))
    assert "gives no hash" in refusal(None, hub) and not list(tmp_path.rglob("out.*"))


@pytest.mark.parametrize("sample", ["large", "small"])
def test_a_prompt_cache_knows_the_model_in_slices(hub, pair, tmp_path, sample):
    """The more tensors share the sample, the less of each is in it. A small one comes with the slices."""
    files = model_files(layers=12, empty_tensors=8192) if sample == "small" else model_files()
    hub.publish(files)
    model = "--model", hub.model, *PIPELINE, "--shares", "3,1"
    pair.pull(*model)
    hub.fetches.clear()
    flags = "--prompt", "abba", "--prompt-cache-file", tmp_path / "cache.safetensors"
    pair.yoke("cache_prompt", *model, *flags)
    assert bool(hub.fetches) == (sample == "large")
    assert yoke_json("generate", "--model", write(files, tmp_path / "whole"), "-m", 1, *flags)[
        "cached_tokens"
    ]


def test_a_stored_copy_of_a_tied_head_is_not_kept(hub, pair, tmp_path):
    hub.publish(model_files(tied=True))
    whole = write(model_files(tied=True), tmp_path / "tied")
    ranks = pair.pull("--model", hub.model, *TENSOR)["ranks"]
    assert sum(rank["share_bytes"] for rank in ranks) < size_of(model_files()) - VOCABULARY * HIDDEN * 2
    assert_same(pair.logits(hub.model, TOKENS, *TENSOR), logits(whole, TOKENS, "--ranks", 2, *TENSOR))


def test_a_folder_streams_from_rank_0_and_stays(hub, machines, folder, expected):
    shutil.copytree(folder, machines.places[0] / "model")
    shutil.copytree(folder, machines.places[1] / "model")
    write({"config.json": model_files()["config.json"]}, machines.places[2] / "model")
    assert_same(machines.logits("model", TOKENS, *TENSOR), expected(*TENSOR))
    ranks = machines.pull("--model", "model", *TENSOR)["ranks"]
    assert [rank["new_bytes"] for rank in ranks] == [0] * 4 and not hub.tokens[False]
    assert machines.stored(0) == machines.stored(1) == 0
    assert all(1 < machines.stored(rank) / ranks[rank]["share_bytes"] <= 1.15 for rank in (2, 3))


def test_a_file_that_is_rewritten_with_its_old_time_streams_again(pair, folder):
    model = shutil.copytree(folder, pair.places[0] / "model")
    pair.pull("--model", "model", *PIPELINE)
    for name in (FIRST, SECOND):
        before = (model / name).stat()
        (model / name).write_bytes(model_files(seed=1)[name])
        os.utime(model / name, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_same(pair.logits("model", TOKENS, *PIPELINE), logits(model, TOKENS))


def released_key(path):
    """The name of a file's slices in the release 375aa6b."""
    name, mask = 0xCBF29CE484222325, 2**64 - 1
    for byte in path.name.encode():
        name = (name ^ byte) * 0x100000001B3 & mask
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
        name = (name ^ name >> shift) * factor & mask
    status = path.stat()
    facts = name, status.st_ino, status.st_size, *divmod(status.st_mtime_ns, 10**9)
    return hashlib.sha256(struct.pack("5Q", *facts)).hexdigest()


def test_slices_under_the_first_releases_keys_are_kept_unless_their_file_has_changed(pair, folder):
    def store_as_released():
        (record,) = (pair.places[1] / "home").rglob("*.json")
        for file in json.loads(record.read_text())["files"]:
            (record.parent / file["key"]).rename(record.parent / released_key(model / file["name"]))

    model = shutil.copytree(folder, pair.places[0] / "model")
    pair.pull("--model", "model", *TENSOR)
    store_as_released()
    assert pair.pull("--model", "model", *TENSOR)["ranks"][1]["new_bytes"] == 0
    store_as_released()
    before = (model / SECOND).stat()
    time.sleep(0.1)
    (model / SECOND).write_bytes(model_files(seed=1)[SECOND])
    os.utime(model / SECOND, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_same(pair.logits("model", TOKENS, *TENSOR), logits(model, TOKENS, *TENSOR, "--ranks", 2))


def test_a_changed_folder_streams_again_and_another_is_refused(machines, folder, tmp_path):
    model = shutil.copytree(folder, machines.places[0] / "model")
    machines.pull("--model", "model", *PIPELINE)
    before = machines.stored(3)
    write(model_files(seed=1), model)
    assert_same(machines.logits("model", TOKENS, *PIPELINE), logits(model, TOKENS))
    assert 0 < machines.stored(3) < 1.5 * before
    shutil.copytree(folder, machines.places[2] / "model")
    message = machines.yoke("pull", "--model", "model", *PIPELINE, status=1).stderr
    assert "rank 2" in message and "other weights there than on rank 0" in message


@pytest.mark.parametrize(
    "name, flags",
    [
        ("deepseek_v3", ["--experts", "sliced", "--quantize", "nvfp4"]),
        ("qwen3_5_moe", ["--experts", "whole", "--quantize", "nvfp4"]),
        ("muse_spark", ["--experts", "sliced", "--quantize", "affine4"]),
    ],
)
def test_experts_and_fused_matrices_stream(tiny_model, name, flags):
    model = tiny_model(name, aligned=True)
    assert_same(streamed_logits(model, TOKENS, *flags), logits(model, TOKENS, *UNEVEN_TENSOR_SPLIT, *flags))


def test_the_caches_are_listed_and_emptied(hub, pair, folder):
    model = shutil.copytree(folder, pair.places[0] / "model")
    assert yoke_json("pull", "--list") == {"cached": []}
    pair.pull("--model", hub.model, *PIPELINE)
    pair.pull("--model", "model", *PIPELINE)
    listed = pair.pull("--list")["cached"]
    assert {(entry["rank"], entry["model"]) for entry in listed} == {
        *((rank, hub.model) for rank in range(2)),
        (1, str(model.resolve())),
    }
    sizes = [entry["slice_bytes"] + entry["whole_bytes"] for entry in listed]
    assert sum(sizes) == sum(map(pair.stored, range(2)))
    assert pair.yoke("pull", "--remove", "--model", hub.model).stdout.count(hub.model) == 2
    assert len(pair.pull("--remove", "--model", "model")["removed"]) == 1
    assert sum(map(pair.stored, range(2))) == 0 and sorted(os.listdir(model)) == sorted(model_files())
    assert "no cache holds" in refusal(None, hub, "--remove")


def test_removing_a_model_leaves_what_other_programs_downloaded(hub, cache):
    from huggingface_hub import hf_hub_download

    hub.publish(model_files() | {"README.md": b"Hello"})
    theirs = [
        hf_hub_download(hub.model, name, endpoint=hub.url, cache_dir=cache) for name in (FIRST, "README.md")
    ]
    yoke("pull", "--model", hub.model)
    snapshot = Path(theirs[0]).parent
    (snapshot / "notes.txt").write_text("Mine")
    assert "that other programs put there" in yoke("pull", "--remove", "--model", hub.model).stdout
    assert sorted(os.listdir(snapshot)) == ["README.md", FIRST, "notes.txt"]
    assert (snapshot / FIRST).read_bytes() == model_files()[FIRST]


def test_ranks_with_one_store_keep_the_model_once_and_show_a_line_each(hub, machines, cache):
    screen, terminal = pty.openpty()
    hub.publish(model_files(layers=6))
    command = [YOKE, "pull", "--model", hub.model, "--ranks", "4", *TENSOR]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal, check=True, timeout=60)
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen), os.close(terminal)
    assert all(f"the shard of rank {rank}" in shown for rank in range(4)) and "\x1b[4A" in shown
    hub.fetches.clear()
    yoke("pull", "--model", hub.model, "--ranks", 2, *PIPELINE)
    stored = sum(path.stat().st_size for path in cache.parent.rglob("*.pack"))
    assert hub.fetches == [] and stored < 1.05 * size_of(model_files(layers=6))


@pytest.mark.parametrize(
    "protocol, file, words",
    [
        (-1, {}, "but rank 0's speaks"),
        (0, {"name": "../../out"}, "is malformed"),
        (0, {"key": "../../out"}, "is malformed"),
    ],
)
def test_a_follower_refuses_another_protocol_and_wrong_names(cache, protocol, file, words):
    files = [{"name": FIRST, "key": "0" * 64, "size": 9} | file]
    manifest = {"name": "a/b", "revision": "main", "commit": "0" * 40, "files": files}
    model = json.dumps({"config": {}, "manifest": manifest})
    done = yoke("launch", "-p", 0, "-n", 2, "--", tool("engine/tool_assign"), protocol, model)
    assert words in done.stdout and not cache.parent.exists()


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--remove"],
        ["--list", "--remove"],
        ["--model", "a/b", "--random-weights"],
        ["--model", "a/b", "--whole", "--ranks", 2],
    ],
)
def test_flags_that_make_no_sense_are_refused(flags):
    assert "yoke pull" in yoke("pull", *flags, status=2).stderr


def test_a_server_of_several_models_downloads_before_any_request(hub, cache, tiny_model):
    hub.publish(model_files())
    with serving(tiny_model("llama", text=True), "--models", hub.model, "--ranks", 2) as server:
        requests = hub.requests.total()
        reply = server.json("/v1/completions", {"model": hub.model, "prompt": TOKENS, "max_tokens": 2})
        assert reply["model"] == hub.model and hub.requests.total() == requests and weights(hub)
