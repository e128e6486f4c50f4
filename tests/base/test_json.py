"""We read what Python's json writes."""

import json
import math
import random

import pytest
from support import run, tool

NUMBERS = [0, -1, 0.1, 1e300, -2.5e-7, math.nan, math.inf, -math.inf, int(1e30)]
NUMBERS += [sign * (2**bits + offset) for sign in (1, -1) for bits in (63, 64) for offset in (-1, 0, 1)]
LETTERS = [
    '"',
    "\\",
    "a",
    "é",
    "🌞",
    "\ud83c",
    "/",
    "\n",
    "NaN",
    "12345678901234567890123",
    ":",
    "{",
    "u0000",
]


def reread(*texts):
    lines = b"".join((text.encode() if isinstance(text, str) else text) + b"\n" for text in texts)
    return run(tool("base/tool_json"), stdin=lines).stdout.splitlines()


def random_value(chance, depth=0):
    kind, size = chance.randrange(5 if depth < 4 else 3), chance.randrange(5)
    if kind < 3:
        return chance.choice(
            [NUMBERS, [None, True, False], ["".join(chance.choices([*LETTERS, "\0"], k=size))]][kind]
        )
    items = [random_value(chance, depth + 1) for _ in range(size)]
    return items if kind == 3 else {"".join(chance.choices(LETTERS, k=3)): item for item in items}


def as_we_hold(value):
    if isinstance(value, str):
        return value.replace("\ud83c", "\ufffd")
    if isinstance(value, list):
        return [as_we_hold(item) for item in value]
    if isinstance(value, dict):
        return {as_we_hold(key): as_we_hold(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def test_random_values_come_back():
    chance = random.Random(1)
    values = [random_value(chance) for _ in range(3000)]
    for value, line in zip(values, reread(*map(json.dumps, values)), strict=True):
        assert json.dumps(json.loads(line)) == json.dumps(as_we_hold(value))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "cut off"),
        ('{"a": [1', "cut off"),
        ("[1,]", "column 4"),
        ("{} {}", "not valid"),
        ("1 2", "not valid"),
        ("[1] // note", "not valid"),
        (b"[1]\0", "not valid"),
        (b'"\xc0\x80"', "not UTF-8"),
        ('{"a\\u0000b": 1}', "U+0000"),
        ("[" * 3000 + "]" * 3000, "deeper"),
    ],
)
def test_anything_else_is_refused(text, words):
    assert words in reread(text)[0]


def test_every_escaped_character_comes_back():
    text = "".join(chr(code) for code in range(1, 0x110000) if not 0xD800 <= code < 0xE000)
    (line,) = run(tool("base/tool_json"), stdin=json.dumps(text) + "\n").stdout.split("\n")[:-1]
    assert json.loads(line) == text
