"""Every command in the guide runs as written, and every link in the manual leads somewhere."""

import json
import os
import re
import signal
import subprocess

import pytest
from hosts import eventually, two_hosts  # noqa: F401
from nodes import computers  # noqa: F401
from support import BUILD, ROOT

GUIDE = ROOT / "docs" / "guide"
WALK, SSH_WALK = GUIDE / "two-machines.md", GUIDE / "ssh.md"
MANUAL = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])


def blocks_of(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.M | re.S)
    assert blocks and 2 * len(blocks) == page.read_text().count("```")
    return blocks


def start_shell(script, folder, home, real_model, enter=()):
    """In a session of its own, so that nothing can prompt on the terminal."""
    cache = {"HF_HUB_CACHE": str(real_model.parents[2]), "HF_HUB_OFFLINE": "1"}
    own = {"HOME": str(home), "YOKE_CACHE": str(home / "cache"), "BUILD": str(BUILD), "MAKEFLAGS": ""}
    with (home / "log").open("w") as log:
        return subprocess.Popen(
            [*enter, "sh", "-exc", script],
            cwd=folder,
            env=os.environ | cache | own,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


@pytest.mark.parametrize("page", sorted({*GUIDE.glob("*.md")} - {WALK, SSH_WALK}), ids=lambda page: page.stem)
def test_a_task(page, real_model, tmp_path):
    shell = start_shell(f'PATH="$BUILD:$PATH"\n{"".join(blocks_of(page))}', tmp_path, tmp_path, real_model)
    assert shell.wait(300) == 0, (tmp_path / "log").read_text()


def test_the_walk_from_two_machines_to_a_served_model(computers, real_model, tmp_path):  # noqa: F811
    install, node, invite, join, trial, serve, call = blocks_of(WALK)
    first, second = computers("ash", "elm")

    def type_on(host, script):
        variables = [f"{name}={host.variables[name]}" for name in ("PATH", "YOKE_HOME", "SUDO_USER")]
        script = f"PATH=~/.local/bin:$PATH\n{script}"
        shell = start_shell(
            f"cd {ROOT}\n{script}", ROOT, tmp_path, real_model, [*host.enter, "env", *variables]
        )
        assert shell.wait(300) == 0, (tmp_path / "log").read_text()
        return (tmp_path / "log").read_text()

    type_on(first, install + node)
    type_on(second, node)
    invitation = re.search(r"^yoke1-.*", type_on(first, invite), re.M)[0]
    assert re.search(r"^ash: .* GB, cpu", type_on(second, join.replace("INVITATION", invitation)), re.M)
    type_on(first, trial + serve)
    eventually(lambda: first.shell("curl --fail http://127.0.0.1:8080/health || true"), 300)
    assert json.loads(first.shell(call))["choices"][0]["message"]["content"].startswith("Hello")
    assert len(second.processes()) > 1


def test_the_walk_over_ssh(two_hosts, real_model, tmp_path):  # noqa: F811
    script, call = f'PATH="$BUILD:$PATH"\n{"".join(blocks_of(SSH_WALK))}', blocks_of(WALK)[-1]
    shell = start_shell(script, tmp_path, tmp_path, real_model, two_hosts.command())

    def served():
        assert shell.poll() is None, (tmp_path / "log").read_text()
        return two_hosts.run("curl", "--fail", "http://127.0.0.1:8080/health", status=None).returncode == 0

    eventually(served, 300)
    reply = json.loads(two_hosts.run("sh", "-ec", call).stdout)
    assert reply["choices"][0]["message"]["content"].startswith("Hello")
    assert len(two_hosts.far.processes()) > 1
    os.killpg(shell.pid, signal.SIGINT)
    shell.wait(30)
    two_hosts.assert_idle()


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], path
