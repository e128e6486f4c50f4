"""Help, man pages and completions, in the programs that read them."""

import os
import pty
import re
import select
import shutil
import subprocess

import pytest
from support import BUILD, run, yoke

SHARE = BUILD / "share"
COMMANDS = re.findall(r"^  (\w+)", yoke("help").stdout, re.M)
# What is typed, and how a tab completes it.
LINES = {
    "yoke gene": "generate",
    "yoke server --decode-c": "--decode-concurrency",
    "yoke generate --split te": "tensor",
    "yoke help perp": "perplexity",
    "yoke chat --model unique": "unique-file",
}


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


@pytest.fixture
def place(tmp_path):
    (tmp_path / "unique-file").touch()
    return tmp_path


def test_help_explains_each_command_and_mistakes_get_suggestions():
    assert len(COMMANDS) > 20 and yoke("--help").stdout == yoke("help").stdout
    for command in COMMANDS:
        assert yoke("help", command).stdout == yoke(command, "--help").stdout
    for word, meant in (
        ("--max-token", "--max-tokens"),
        ("--quantise=a", "--quantize"),
        ("--temperature", "--temp"),
    ):
        assert f"did you mean {meant}?" in yoke("generate", word, status=2).stderr
    assert "did you mean" not in yoke("generate", "--colour", status=2).stderr
    assert (
        "did you mean generate?"
        in yoke("genrate", status=2).stderr
        == yoke("help", "genrate", status=2).stderr
    )


def test_the_version_comes_with_the_devices():
    done = yoke("--version")
    assert re.fullmatch(r"yoke \d+\.\d+\.\d+\n", done.stdout) and re.search(
        r"^cpu\tcpu, \w+$", done.stderr, re.M
    )


@pytest.mark.full
@needs("mandoc")
def test_each_man_page_is_valid_and_has_every_flag():
    for command in ["", *COMMANDS]:
        page = SHARE / "man/man1" / f"yoke-{command}.1".replace("-.", ".")
        complaints = run("mandoc", "-Tlint", "-Wwarning", page, status=None).stdout.splitlines()
        assert [line for line in complaints if "missing date" not in line] == []
        text = re.sub(".\b", "", run("mandoc", "-Tascii", page).stdout)
        words = re.findall(r"--[\w-]+", yoke(command, "--help").stdout) if command else COMMANDS
        assert all(word in text for word in words)


def complete_on_a_terminal(shell, setup, place):
    """Each completed line is run, with a `yoke` that prints its last word."""
    ours, theirs = pty.openpty()
    variables = os.environ | {"HOME": str(place), "TERM": "dumb"}
    with subprocess.Popen(
        shell, stdin=theirs, stdout=theirs, stderr=theirs, cwd=place, env=variables, start_new_session=True
    ) as process:
        os.close(theirs)

        def answer(line):
            os.write(ours, f"{line}\n".encode())
            output = ""
            while not (found := re.search(r"<<([\w-]*)>>", output)):
                assert select.select([ours], [], [], 60)[0], output
                output += os.read(ours, 4096).decode(errors="replace")
            return found[1]

        try:
            answer(setup + '; yoke() { echo "<<${@: -1}>>"; }; yoke ready')
            return {line: answer(f"{line}\t") for line in LINES}
        finally:
            process.kill()
            os.close(ours)


@needs("bash")
def test_bash_completes(place):
    setup = f"source '{SHARE}/bash-completion/completions/yoke'"
    assert complete_on_a_terminal(["bash", "--norc", "-i"], setup, place) == LINES


@pytest.mark.full
@needs("zsh")
def test_zsh_completes(place):
    setup = f"fpath=('{SHARE}/zsh/site-functions' $fpath); autoload compinit; compinit -u"
    assert complete_on_a_terminal(["zsh", "-f", "-i"], setup, place) == LINES


@pytest.mark.full
@needs("fish")
def test_fish_completes(place):
    for line, word in LINES.items():
        script = (
            f"function yoke; end; source '{SHARE}/fish/vendor_completions.d/yoke.fish'; complete -C '{line}'"
        )
        done = run("fish", "--no-config", "-c", script, cwd=place, env={"HOME": str(place)})
        assert [one.split("\t")[0] for one in done.stdout.splitlines()] == [word] and not done.stderr
