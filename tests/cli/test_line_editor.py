"""chat on a terminal."""

import contextlib
import fcntl
import os
import pty
import re
import select
import subprocess
import termios

import pytest
from support import YOKE

UP, ALT_ENTER, CTRL_A, CTRL_C, CTRL_D = "\x1b[A", "\x1b\r", "\x01", "\x03", "\x04"
# The error tells what was sent.
TEMPLATE = "{{ raise_exception('got ' ~ (messages[-1].content | tojson) ~ '.') }}"


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


@contextlib.contextmanager
def terminal(model, *flags):
    """Gives a function that types, and returns what is shown up to the next prompt."""
    ours, theirs = pty.openpty()
    usual = termios.tcgetattr(theirs)
    chat = subprocess.Popen(
        [YOKE, "chat", "--model", model, "-m", "3", "--verbose", "True", *flags],
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm", "LC_ALL": "C.UTF-8"},
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )

    def after(keys):
        os.write(ours, keys.encode())
        seen = b""
        while not re.search(rb"\x1b\[\?2004h.*>> $", seen, re.DOTALL):
            assert select.select([ours], [], [], 30)[0], seen
            seen += os.read(ours, 4096)
        return seen.decode(errors="replace")

    try:
        after("")
        yield after
        os.write(ours, CTRL_D.encode())
        assert chat.wait(30) == 0
        assert termios.tcgetattr(theirs) == usual
    finally:
        chat.kill()
        chat.wait()
        os.close(ours)
        os.close(theirs)


def test_lines_are_edited_and_recalled(tiny_model):
    with terminal(tiny_model("llama", text=True), "--ranks", "2") as after:
        assert "Prompt: 6 tokens" in after(f"bc{CTRL_A}a\n")
        after("r\n")
        assert "Prompt: 6 tokens, 5 of them cached" in after(f"{UP}{UP}\n")
        assert "Alt-Enter" in after("/help\r")


@pytest.mark.parametrize("ranks", "12")
def test_what_is_pasted_or_typed_is_one_message(tiny_copy, ranks):
    model = tiny_copy("llama", text=True)
    (model / "chat_template.jinja").write_text(TEMPLATE)
    messages = {
        pasted("if a:\r\tb\r\rq"): r"if a:\n\tb\n\nq",
        pasted("a\r\nb\r\n\r\nc\nd"): r"a\nb\n\nc\nd",
        f"see {pasted('Zürich 🌞')}!": "see Zürich 🌞!",
        f"one{ALT_ENTER}two\\\rthree\tfour": r"one\ntwo\nthree\tfour",
        f"wrong{ALT_ENTER}too{CTRL_C}{CTRL_C}right": "right",
        UP: "right",
    }
    with terminal(model, "--ranks", ranks) as after:
        for keys, message in messages.items():
            shown = after(f"{keys}\r")
            assert re.findall('got "(.*)"\\.', shown) == [message], shown
