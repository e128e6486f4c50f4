"""What a paired machine may have a node do."""

import re
import struct
from contextlib import closing

import pytest
from hosts import eventually
from nodes import receive
from serving import serving
from support import ROOT, yoke

FRAMES = re.findall(r"^    ((?:ORDER|REPORT)_\w+),", (ROOT / "src/launch/channel.h").read_text(), re.M)
RANK = [("VARIABLE", "MLX_RANK=0"), ("FILE", "MLX_HOSTFILE="), ("SELF", "")]
COMMANDS = [
    "generate",
    "chat",
    "server",
    "cache_prompt",
    "plan",
    "benchmark",
    "perplexity",
    "lora",
    "logits",
    "pull",
    "follow",
]


def obey(caller, node, orders):
    """Gives what the agent reports, up to the rank's end or a refusal."""
    connection, answer = caller.call(node, {"do": "agent"})
    with closing(connection):
        assert answer == {}
        while receive(connection, 1) != b"\n":
            pass
        frames = b""
        for kind, text in [*orders, ("START", "")]:
            body = str(text).encode()
            frames += struct.pack("<BI", FRAMES.index(f"ORDER_{kind}"), len(body)) + body
        connection.sendall(frames)  # at once, since the node hangs up at the first order that it refuses
        reports = {}
        while not {"REPORT_FAILED", "REPORT_ENDED"} & set(reports):
            kind, size = struct.unpack("<BI", receive(connection, 5))
            reports[FRAMES[kind]] = reports.get(FRAMES[kind], "") + receive(connection, size).decode()
        return reports


def words(*given):
    return [("WORD", word) for word in given]


def test_a_member_can_start_nothing_but_a_model_command(machines, tmp_path):
    ash, elm = machines("ash", "elm")
    mark = tmp_path / "mark"
    for orders in [
        words("touch", mark),
        [*RANK, *words("launch", "--", "touch", mark)],
        [*RANK, *words("node", "--install")],
        [*RANK, *words("convert", "--mlx-path", mark)],
        [*RANK, *words("doctor", "--output", mark)],
        [("SELF", ""), *words("generate", "m", "--ranks", 2)],
        *(
            [*RANK, order, *words("generate", "--help")]
            for order in [
                ("VARIABLE", "LD_PRELOAD=x"),
                ("VARIABLE", "YOKE_CUDA_LIBRARY=x"),
                ("VARIABLE", f"MLX_HOSTFILE={mark}"),
                ("VARIABLE", "YOKE_CONFINED"),
                ("VARIABLE", "MLX_RANK"),
                ("FILE", "YOKE_GGML_LIBRARY=x"),
                ("ATTACH", "0 1 2"),
            ]
        ),
    ]:
        assert "a node " in obey(ash, elm, orders)["REPORT_FAILED"], orders
    assert "Usage: yoke generate" in obey(ash, elm, [*RANK, *words("generate", "--help")])["REPORT_STDOUT"]
    assert not mark.exists()
    eventually(lambda: len(elm.processes()) == 1)


def test_a_leader_on_a_node_opens_no_file_but_its_model(machines, tmp_path):
    ash, elm = machines("ash", "elm")
    for command, flag in [
        ("generate", "--json-schema"),
        ("generate", "--image"),
        ("generate", "--prompt-cache-file"),
        ("server", "--chat-template"),
        ("server", "--allow-image-folder"),
        ("perplexity", "--data"),
        ("logits", "-o"),
        ("lora", "-c"),
        ("lora", "--adapter-path"),
        ("plan", "--machines"),
        ("benchmark", "--trace"),
    ]:
        reports = obey(ash, elm, [*RANK, *words(command, "m", flag, tmp_path / "file")])
        assert "a node opens only models" in reports["REPORT_STDERR"], flag


def test_nor_does_a_chat_there_open_an_image(machines, vision_model, tmp_path):
    ash, _ = machines("ash", "elm")
    chat = ash.yoke("chat", vision_model("idefics3"), "--hosts", "elm", stdin="/image a.png\n", status=None)
    assert "a node opens only models" in chat.stderr


def test_every_flag_that_takes_text_has_been_judged():
    """A new one that may name a file must say FILE or FOLDER, or be added to confinement.c."""
    judged = """--against --allowed-hosts --allowed-origins --api-key --chat-feature --chat-template
    --chat-template-args --chat-template-config --completion-feature --depth --device --draft-model
    --extra-eos-token --host --hosts --json-schema --keys --machines --memory-limit --model --models
    --mpi-arg --prefill-response --prompt --prompt-feature --quantize-except --served-model-name --shares
    --system-prompt --text-feature --tokens"""
    found = set()
    for command in COMMANDS:
        for name, value in re.findall(r"^  (?:-\S+, )*(--\S+) (\S+)", yoke(command, "--help").stdout, re.M):
            if not re.search(r"FILE|FOLDER|\||^(.|SIZE)$", value):
                found.add(name)
    assert found == set(judged.split())


@pytest.mark.parametrize("variable", ["HF_TOKEN", "YOKE_API_KEY"])
def test_a_job_does_not_get_the_nodes_secrets(machines, tiny_model, variable):
    ash, elm = machines("ash", "elm")
    elm.stop()
    elm.variables[variable] = "secret"
    elm.start()
    ash.variables |= {"HF_TOKEN": "", "HF_TOKEN_PATH": "/dev/null"}
    with serving(tiny_model("llama", text=True), "--hosts", "all", **ash.options):
        (rank,) = elm.ranks()
        assert "secret" not in rank.environ().values() and rank.environ()["HF_TOKEN_PATH"] == "/dev/null"


def test_several_models_run_on_paired_machines(machines, tiny_model):
    ash, elm = machines("ash", "elm")
    model = tiny_model("llama", text=True)
    with serving(model, "--models", f"other={model}", "--hosts", "all", **ash.options) as server:
        assert (
            server.json("/v1/completions", {"model": "other", "prompt": "a", "max_tokens": 2})["model"]
            == "other"
        )
        assert len(elm.ranks()) == 2
