"""The real Claude Code and Codex, against a scripted model that falls silent in the middle of a call.

Codex gets a timeout that is shorter than the silence. Claude Code's cannot be made so short, so only
AGENT_SILENCE=700, which lets the silence last so many seconds, outlasts the timeouts that both come with.
"""

import importlib.util
import json
import os
import signal
import struct
import subprocess
import time
import zlib
from pathlib import Path

import pytest
from hosts import eventually
from running import Running
from serving import scripted_model, serving

pytestmark = pytest.mark.full

OWN_TIMEOUTS = "AGENT_SILENCE" in os.environ
SILENCE, TIMEOUT_MS = float(os.environ.get("AGENT_SILENCE", 6)), 3000
WORDS = [f"word{number} " for number in range(50)]

# The prompt is only the cue for the next script, so that an agent's instructions cost no time.
TEMPLATE = (
    "{% set results = messages | selectattr('content', 'string') | selectattr('content', 'ne', '')"
    " | map(attribute='content') | join %}"
    "{% if 'the type image' not in results %}look{% elif results.count('<tool_response>\\n') < 2 %}write"
    "{% else %}finish{% endif %}<end><assistant>"
)


def png():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 8, 8, 8, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(72))) + chunk(b"IEND", b"")


def program(package, path):
    return Path(importlib.util.find_spec(package).submodule_search_locations[0]) / path


def call(name, arguments):
    """In tokens, of which the words are one each."""
    before, words, after = json.dumps({"name": name, "arguments": arguments}).partition("WORDS")
    return ["<tool_call>" + before, *(WORDS if words else []), after + f"</tool_call>{' ' * bool(words)}"]


def converse(tmp_path, look, write, command, environment):
    """Gives what the agent printed."""
    scripts = {"look": call(*look), "write": call(*write), "finish": ["All done."]}
    model = scripted_model(
        tmp_path / "model", scripts, intermediate_size=1 << 16, max_position_embeddings=1 << 18
    )
    (model / "chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "picture.png").write_bytes(png())
    flags = ["--ranks", 2, "--threads", 1, "--timeout", 2 * SILENCE + 60, "--speculate", "off"]
    with serving(model, *flags) as server:
        follower = server.json("/status")["ranks"][1]["pid"]
        # Whatever else an agent would call goes to our server too, which refuses it.
        proxies = dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"], server.url) | {
            "NO_PROXY": "127.0.0.1"
        }
        variables = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), **proxies, **environment(server.url)}
        agent = Running(command(server.url), tmp_path, stdin=subprocess.DEVNULL, cwd=tmp_path, env=variables)
        try:
            eventually(
                lambda: server.metric("generated_tokens_total") > 6 or agent.process.poll() is not None, 120
            )
            os.kill(follower, signal.SIGSTOP)
            generated = server.metric("generated_tokens_total")
            time.sleep(SILENCE)
            os.kill(follower, signal.SIGCONT)
            assert agent.process.wait(120) == 0, agent.stdout + agent.stderr + server.stderr
        finally:
            agent.process.kill()
        assert 6 < generated < len(WORDS), agent.stdout + agent.stderr + server.stderr
        assert server.metric('requests_total{status="200"}') == 3 and " 499" not in server.stderr, (
            server.stderr
        )
    assert (tmp_path / "written.txt").read_text().split() == "".join(WORDS).split()
    return agent.stdout


def test_claude_code(tmp_path):
    def environment(url):
        return {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_AUTH_TOKEN": "none",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }

    said = converse(
        tmp_path,
        ("Read", {"file_path": str(tmp_path / "picture.png")}),
        ("Write", {"file_path": str(tmp_path / "written.txt"), "content": "WORDS"}),
        lambda url: [
            program("claude_agent_sdk", "_bundled/claude"),
            "-p",
            "Go",
            "--allowedTools",
            "Read,Write",
        ],
        environment,
    )
    assert said.strip() == "All done."


def test_codex(tmp_path):
    def command(url):
        provider = f'name="yoke", base_url="{url}/v1", wire_api="responses", stream_max_retries=0'
        provider += "" if OWN_TIMEOUTS else f", stream_idle_timeout_ms={TIMEOUT_MS}"
        settings = [
            "model=yoke",
            "model_provider=yoke",
            f"model_providers.yoke={{{provider}}}",
            "analytics.enabled=false",
        ]
        flags = [
            "--skip-git-repo-check",
            "--sandbox",
            "danger-full-access",
            *(f"--config={each}" for each in settings),
        ]
        return [program("codex_cli_bin", "bin/codex"), "exec", *flags, "Go"]

    look, write = (
        ("view_image", {"path": "picture.png"}),
        ("exec_command", {"cmd": "echo WORDS >written.txt"}),
    )
    assert converse(tmp_path, look, write, command, lambda url: {}).strip() == "All done."
