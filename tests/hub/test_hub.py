import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir, snapshot_download
from huggingface_hub.utils import WeakFileLock
from support import REAL_MODEL, run, tool

RESOLVE = tool("hub/tool_resolve")
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
SIZE = 400_000
TEXT = {"config.json": b"{}", "tokenizer.json": b'{"model": 1}', "chat_template.jinja": b""}
SINGLE = TEXT | {WEIGHTS: random.Random(0).randbytes(SIZE)}
SHARDS = {"model-1.safetensors": b"one", "more/model 2#?%é.safetensors": b"two"}
EXTRA = {
    "README.md": b"hi",
    "pytorch_model.bin": b"x",
    "consolidated.safetensors": b"y",
    "onnx/config.json": b"z",
}


def index_of(*names):
    return {
        INDEX: json.dumps({"weight_map": {f"tensor{i}": name for i, name in enumerate(names * 2)}}).encode()
    }


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def fetch(hub, cache):
    return lambda model=hub.model, files="all", **env: Path(
        run(RESOLVE, model, files, env=env).stdout.splitlines()[-1]
    )


@pytest.fixture
def refusal(hub, cache):
    return lambda model=hub.model, **env: run(RESOLVE, model, "all", env=env, status=1).stderr


@pytest.fixture
def start(hub, cache):
    """Starts a download, and returns once it has reported some of the weights."""
    processes = []

    def start(least=1):
        process = subprocess.Popen([RESOLVE, hub.model, "all"], stdout=subprocess.PIPE, text=True)
        processes.append(process)
        assert any(line.endswith(f"{WEIGHTS}\n") and int(line.split()[0]) >= least for line in process.stdout)
        return process

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def offsets(hub):
    return [offset for name, offset in hub.fetches if name == WEIGHTS]


@pytest.mark.parametrize("listing", ["whole", "no tree", "no api", "stale"])
@pytest.mark.parametrize(
    "wanted, unwanted",
    [
        (SINGLE, {}),
        (SINGLE, SHARDS | index_of(*SHARDS)),
        (TEXT | SHARDS | index_of(*SHARDS), {"model-3.safetensors": b"3"}),
    ],
    ids=["single", "both", "shards"],
)
def test_one_set_of_weights_arrives_once(hub, cache, fetch, listing, wanted, unwanted):
    commit = hub.publish(EXTRA | unwanted | wanted)
    hub.stale_commit = "f" * 40 if listing == "stale" else None
    hub.faults[{"no tree": "tree", "no api": "revision"}.get(listing)] = [404, 404]
    folder = fetch()
    assert folder == cache / "models--some-org--a.model/snapshots" / commit
    assert contents(folder) == wanted
    hub.fetches.clear()
    assert fetch() == fetch(HF_HUB_OFFLINE="1") == folder and hub.fetches == []


def test_shards_need_no_index(hub, fetch):
    files = TEXT | {"model-1.safetensors": b"one", "model-2.safetensors": b"two"}
    hub.publish(files | EXTRA)
    assert contents(fetch()) == files


def test_text_comes_without_weights(hub, fetch, refusal):
    hub.publish(SINGLE)
    assert contents(fetch(files="text")) == TEXT
    assert f"is partial: it lacks {WEIGHTS}" in refusal(HF_HUB_OFFLINE="true")


def test_hashes_hold_at_every_length_of_a_block(hub, fetch):
    chance = random.Random(1)
    files = TEXT | {
        f"additional_chat_templates/{size}.jinja": chance.randbytes(size) for size in range(40, 130)
    }
    hub.publish(files)
    assert contents(fetch(files="text")) == files


def test_progress_rises_and_ends_once(hub, cache):
    hub.publish(SINGLE)
    lines = [line.split() for line in run(RESOLVE, hub.model, "all").stdout.splitlines()[:-1]]
    done = [int(done) for done, total, name in lines if name == WEIGHTS and int(total) == SIZE]
    assert done == sorted(done) and done[0] == 0 and done.index(SIZE) == len(done) - 1
    assert len(run(RESOLVE, hub.model, "all").stdout.splitlines()) == 1


def test_huggingface_hub_uses_what_we_fetched(hub, cache, fetch):
    files = TEXT | SHARDS | index_of(*SHARDS)
    hub.publish(files)
    folder = fetch()
    hub.fetches.clear()
    for offline in (True, False):
        options = {"cache_dir": cache, "endpoint": hub.url, "token": False, "local_files_only": offline}
        assert Path(snapshot_download(hub.model, **options)) == folder
        assert Path(hf_hub_download(hub.model, "config.json", **options)) == folder / "config.json"
    scan = scan_cache_dir(cache)
    assert [(repo.repo_id, repo.nb_files, list(repo.refs)) for repo in scan.repos] == [
        (hub.model, 6, ["main"])
    ]
    assert hub.fetches == [] and scan.warnings == []


@pytest.mark.parametrize("whole", [True, False])
def test_we_use_what_huggingface_hub_fetched(hub, cache, fetch, whole):
    hub.publish(SINGLE)
    options = {"cache_dir": cache, "endpoint": hub.url, "token": False}
    if whole:
        folder = Path(snapshot_download(hub.model, **options))
    else:
        folder = [Path(hf_hub_download(hub.model, name, **options)) for name in SINGLE][0].parent
    hub.fetches.clear()
    assert fetch(HF_HUB_OFFLINE="1") == fetch() == folder and hub.fetches == []


def test_a_real_model_equals_that_of_huggingface_hub(real_model, tmp_path):
    done = run(RESOLVE, REAL_MODEL, "text", env={"HF_HUB_CACHE": str(tmp_path)}, status=None)
    if "cannot get" in done.stderr or "HF_HUB_OFFLINE" in done.stderr:
        pytest.skip(f"needs the model hub: {done.stderr}")
    assert done.returncode == 0, done.stderr
    ours = contents(Path(done.stdout.splitlines()[-1]))
    assert "tokenizer.json" in ours and ours == {name: (real_model / name).read_bytes() for name in ours}


def test_revisions_share_their_blobs(hub, fetch):
    old = hub.publish(SINGLE)
    fetch()
    hub.publish(SINGLE | {"config.json": b"[]"}, "refs/pr/1")
    new = hub.publish(SINGLE | {"config.json": b"1"})
    assert fetch().name == fetch(HF_HUB_OFFLINE="1").name == new
    assert fetch(f"{hub.model}@{old}").name == old
    assert contents(fetch(f"{hub.model}@refs/pr/1"))["config.json"] == b"[]"
    assert offsets(hub) == [0]


def test_a_failed_update_leaves_the_old_commit_usable(hub, fetch, refusal):
    old = hub.publish(SINGLE)
    fetch()
    hub.publish(SINGLE | {WEIGHTS: b"new"})
    hub.faults[WEIGHTS] = [404]
    assert f"cannot download {WEIGHTS}" in refusal()
    assert fetch(HF_HUB_OFFLINE="1").name == old


@pytest.mark.parametrize(
    "faults, expected",
    [
        (["cut", "cut"], [0, SIZE // 2, SIZE * 3 // 4]),
        (["cut", "no ranges"], [0, SIZE // 2]),
        (["stall"], [0, SIZE // 2]),
        ([503, 429], [0, 0, 0]),
        (["damage"], [0, 0]),
        (["cut", "damage"], [0, SIZE // 2, 0]),
    ],
)
def test_faults_are_overcome(hub, fetch, faults, expected):
    hub.publish(SINGLE)
    hub.faults |= {WEIGHTS: list(faults), "revision": [502], "tree": [500]}
    assert contents(fetch(HF_HUB_DOWNLOAD_TIMEOUT="2")) == SINGLE
    assert offsets(hub) == expected


@pytest.mark.parametrize(
    "name, fault, words",
    [
        (WEIGHTS, "damage", "another hash"),
        ("tokenizer.json", "damage", "another hash"),
        ("tokenizer.json", "pad", "longer than"),
    ],
)
def test_wrong_bytes_never_enter_the_snapshot(hub, cache, refusal, name, fault, words):
    hub.publish(SINGLE)
    hub.faults[name] = [fault] * 2
    message = refusal()
    assert name in message and words in message and not list(cache.rglob(name))


def test_a_killed_download_resumes(hub, fetch, start):
    hub.publish(SINGLE)
    hub.faults[WEIGHTS] = ["stall"]
    start(SIZE // 2).kill()
    assert contents(fetch()) == SINGLE and offsets(hub) == [0, SIZE // 2]


def test_cut_off_weights_are_fetched_again(hub, fetch):
    hub.publish(SINGLE)
    os.truncate(fetch() / WEIGHTS, 10)
    assert contents(fetch()) == SINGLE


def test_processes_share_one_download_and_its_progress(hub, start):
    hub.publish(SINGLE)
    hub.faults[WEIGHTS] = ["stall"]
    processes = [start() for _ in range(3)]
    hub.proceed.set()
    for process in processes:
        assert contents(Path(process.stdout.read().splitlines()[-1])) == SINGLE
    assert offsets(hub) == [0]


def test_the_lock_of_huggingface_hub_is_awaited_but_not_for_ever(hub, cache, fetch, refusal):
    hub.publish(SINGLE)
    blob = (fetch() / WEIGHTS).resolve()
    blob.unlink()
    with WeakFileLock(cache / ".locks" / blob.parent.parent.name / f"{blob.name}.lock"):
        assert "another process holds" in refusal(HF_HUB_DOWNLOAD_TIMEOUT="0.02")
    assert offsets(hub) == [0]


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
@pytest.mark.parametrize("listed", [True, False])
def test_the_token_stays_with_the_hub(hub, fetch, host, listed):
    hub.publish(SINGLE | EXTRA)
    hub.gate = "hf_secret"
    hub.link_url = hub.storage_url = f"http://{host}:{hub.storage.server_port}"
    hub.faults["tree"] = [] if listed else [404]
    assert contents(fetch(HF_TOKEN="hf_secret")) == SINGLE
    assert hub.tokens == {False: {"Bearer hf_secret"}, True: {None}}


def test_a_gated_model_says_what_to_do(hub, cache, fetch, refusal):
    hub.publish(SINGLE)
    hub.gate = "hf_secret"
    assert f"is gated: accept its terms at {hub.url}/{hub.model}, and set HF_TOKEN" in refusal()
    message = refusal(HF_TOKEN="hf_wrong")
    assert "check that your token" in message and "hf_wrong" not in message
    assert "one access token and nothing else" in refusal(HF_TOKEN="hf_secret\r\nOther: header")
    (cache.parent / "token").write_bytes(b"\xef\xbb\xbfhf_secret\r\n")
    assert contents(fetch()) == SINGLE


def test_a_refused_listing_is_final(hub, refusal):
    hub.publish(SINGLE)
    hub.faults["tree"] = [403]
    assert "HTTP 403" in refusal() and hub.fetches == []


def test_what_is_missing_is_named(hub, refusal):
    hub.publish(TEXT | EXTRA)
    hub.publish(TEXT | index_of("absent.safetensors"), "holes")
    hub.publish(TEXT | index_of("../../outside"), "outside")
    hub.publish({WEIGHTS: b"w"}, "bare")
    assert "neither a folder nor a model" in refusal("some-org/other")
    assert "has no branch, tag or commit 'v2'" in refusal(f"{hub.model}@v2")
    assert f"has neither {WEIGHTS} nor" in refusal()
    assert "has no absent.safetensors" in refusal(f"{hub.model}@holes")
    assert "outside its own folder" in refusal(f"{hub.model}@outside")
    assert "has no config.json" in refusal(f"{hub.model}@bare")


@pytest.mark.parametrize("model", ["", "name", "./a", "a/b/c", "a/..", "a--b/c", "a/b@", "a/b@../c", "a/b?c"])
def test_what_is_no_id_asks_nobody(hub, refusal, model):
    assert "no model id" in refusal(model) and not hub.tokens[False]


def test_a_folder_comes_before_an_id(hub, cache, refusal, tmp_path):
    (tmp_path / hub.model).mkdir(parents=True)
    assert run(RESOLVE, hub.model, "all", cwd=tmp_path).stdout == f"{hub.model}\n"
    assert "is a file" in refusal(sys.executable) and not hub.tokens[False]


def test_offline_asks_nobody(hub, refusal):
    hub.publish(SINGLE)
    assert "HF_HUB_OFFLINE forbids" in refusal(HF_HUB_OFFLINE="1") and not hub.tokens[False]


def test_without_the_hub_the_cache_serves(hub, fetch, refusal):
    hub.publish(SINGLE)
    folder = fetch()
    hub.stop()
    assert fetch() == folder
    message = refusal("some-org/other", HF_HUB_ETAG_TIMEOUT="0.3")
    assert "nor in the cache" in message and f"cannot get {hub.url}" in message


@pytest.mark.parametrize(
    "variable, below", [("HF_HUB_CACHE", ""), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")]
)
def test_variables_place_the_cache(hub, fetch, tmp_path, variable, below):
    hub.publish(SINGLE)
    assert fetch(**{variable: "~/a place"}).parents[2] == tmp_path / "a place" / below


def test_bad_settings_are_named(refusal):
    assert "HF_ENDPOINT must start with" in refusal(HF_ENDPOINT="127.0.0.1")
    assert "HF_HUB_DOWNLOAD_TIMEOUT must be a number" in refusal(HF_HUB_DOWNLOAD_TIMEOUT="soon")


def test_a_model_beyond_the_disk_is_refused_at_once(hub, cache, fetch, refusal):
    hub.publish(SINGLE)
    fetch(files="text")
    (saved,) = cache.glob("*/trees/*.json")
    saved.write_text(saved.read_text().replace(f": {SIZE}", f": {10**18}"))
    assert "make room" in refusal() and offsets(hub) == []


def test_a_failed_write_is_named_and_resumed(hub, fetch):
    hub.publish(SINGLE)
    done = run("sh", "-c", 'ulimit -f 100; exec "$@"', "sh", RESOLVE, hub.model, "all", status=1)
    assert "cannot write" in done.stderr
    assert contents(fetch()) == SINGLE and offsets(hub)[1] > 0


@pytest.mark.parametrize("verb", ["revision", "resolve"])
def test_the_rate_limit_is_waited_out(hub, fetch, verb):
    hub.publish(SINGLE)
    fetch(files="text")
    hub.limited_until[verb] = time.monotonic() + 1.5
    hub.requests.clear()
    assert contents(fetch(HF_HUB_DOWNLOAD_TIMEOUT="0.2", HF_HUB_ETAG_TIMEOUT="0.8")) == SINGLE
    assert hub.requests[verb] <= 3


@pytest.mark.parametrize("recorded", [False, True])
def test_an_expired_token_is_named_unless_none_is_needed(hub, cache, fetch, refusal, recorded):
    cache.parent.mkdir(parents=True)
    (cache.parent / "token").write_text("hf_expired")
    if recorded:
        hub.expiry_message = "Invalid credentials"
        (cache.parent / "stored_tokens").write_text("[mine]\nhf_token = hf_expired\nexpires_at = 1000\n\n")
    hub.publish(SINGLE)
    hub.gate = "hf_secret"
    assert "token has expired" in refusal() and "hf auth login" in refusal()
    hub.gate = None
    assert contents(fetch()) == SINGLE


def test_the_address_of_a_models_page(hub, fetch):
    hub.publish(SINGLE)
    other = hub.publish(SINGLE | {"config.json": b"{ }"}, "refs/pr/1")
    for address in ["https://huggingface.co/%s", "hf.co/%s/", "https://huggingface.co/%s/blob/main/a?b=c"]:
        assert fetch(address % hub.model) == fetch()
    assert fetch(f"https://huggingface.co/{hub.model}/tree/refs%2Fpr%2F1").name == other


def test_shards_that_the_index_does_not_name(hub, fetch):
    shards = {"model-1-of-2.safetensors": b"one", "model-2-of-2.safetensors": b"two"}
    files = TEXT | index_of("model-1-of-3.safetensors") | shards
    hub.publish(files)
    assert contents(fetch()) == files == contents(fetch(HF_HUB_OFFLINE="1"))
