"""The units that `yoke node --install` writes, as systemd's and Python's parsers read them."""

import os
import plistlib
import shutil
from pathlib import Path

import pytest
from hosts import require_namespaces
from support import YOKE, run

ODD = "a b%n$HOME'\"\\<&>\xe9"
FLAGS = ["--name", "ash", "--listen", "[::1]:7", "--no-discovery"]


class Installer:
    """A user, or root. The folder of system services is a stand-in, and the managers only note calls."""

    def __init__(self, folder, who):
        self.folder, self.root = folder, who != "user"
        for name in ("systemctl", "loginctl", "launchctl"):
            (folder / name).write_text(
                f'#!/bin/sh\necho {name} "$@" >>{folder}/calls\n! test -e {folder}/broken\n'
            )
            (folder / name).chmod(0o755)
        self.home = folder / ODD
        self.variables = {
            "PATH": f"{folder}:{os.environ['PATH']}",
            "HOME": str(folder),
            "XDG_CONFIG_HOME": "",
        }
        self.variables |= {
            "YOKE_HOME": str(self.home),
            "HF_TOKEN": "secret",
            "SUDO_USER": "daemon" * (who == "sudo"),
        }
        self.enter = []
        if self.root or os.geteuid() == 0:
            require_namespaces(["unshare"])
            (folder / "system").mkdir()
            script = f'mount --bind {folder}/system /etc/systemd/system && exec "$@"'
            as_user = ["unshare", "--map-user=1000", "--map-group=1000"]
            self.enter = ["unshare", "--mount", "sh", "-c", script, "sh"] if self.root else as_user

    def node(self, *words, **options):
        return run(*self.enter, YOKE, "node", *words, env=self.variables, **options)

    def calls(self):
        lines = (self.folder / "calls").read_text().splitlines()
        (self.folder / "calls").unlink()
        return lines


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
@pytest.mark.parametrize("who", ["user", "root", "sudo"])
def test_systemd_reads_the_unit_as_it_was_meant(tmp_path, who):
    installer, scope = Installer(tmp_path, who), "--user" if who == "user" else "--system"
    installer.node("--install", *FLAGS)
    unit = tmp_path / (".config/systemd/user" if who == "user" else "system") / "yoke-node.service"
    verify = ["systemd-analyze", scope, "verify", unit]
    assert str(unit) not in run(*verify, env={"XDG_RUNTIME_DIR": str(tmp_path)}).stderr
    parsed = run(*verify, env={"XDG_RUNTIME_DIR": str(tmp_path), "SYSTEMD_LOG_LEVEL": "debug"}).stdout
    assert f"Environment: YOKE_HOME={installer.home}\n" in parsed and "secret" not in parsed
    assert f'Command Line: {YOKE} node --name ash --listen "[::1]:7" --no-discovery\n' in parsed
    assert ("User: daemon" in parsed) == (who == "sudo") == (installer.home.owner() == "daemon")
    verbs = ["daemon-reload", "enable yoke-node.service", "restart yoke-node.service"]
    lingers = ["loginctl enable-linger"] * (who == "user")
    assert installer.calls() == [*(f"systemctl {scope} {verb}" for verb in verbs), *lingers]
    installer.node("--uninstall")
    assert not unit.exists() and f"systemctl {scope} stop yoke-node.service" in installer.calls()
    assert "There is no" in installer.node("--uninstall").stderr


def test_the_property_list_says_what_was_meant(tmp_path):
    installer, launchd = Installer(tmp_path, "user"), ["--service-manager", "launchd"]
    installer.node("--install", *launchd)
    installer.node("--install", *launchd, *FLAGS)
    path = tmp_path / "Library/LaunchAgents/yoke.node.plist"
    job = plistlib.loads(path.read_bytes())
    assert job["ProgramArguments"] == [str(YOKE), "node", *FLAGS] and job["KeepAlive"] and job["RunAtLoad"]
    assert Path(job["EnvironmentVariables"]["YOKE_HOME"]) == installer.home.resolve()
    installer.node("--uninstall", *launchd)
    assert [call.split()[1] for call in installer.calls()] == ["bootstrap", "bootout", "bootstrap", "bootout"]
    assert not path.exists()


def test_anothers_unit_stays_and_a_failure_to_start_is_told(tmp_path):
    installer, systemd = Installer(tmp_path, "user"), ["--service-manager", "systemd"]
    (tmp_path / "broken").touch()
    assert "run `yoke node` yourself" in installer.node("--install", *systemd, status=1).stderr
    unit = tmp_path / ".config/systemd/user/yoke-node.service"
    unit.write_text("[Service]\n")
    for verb in ("--install", "--uninstall"):
        assert str(unit) in installer.node(verb, *systemd, status=1).stderr
    assert unit.read_text() == "[Service]\n"
