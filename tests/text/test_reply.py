"""Parsing replies in each family's syntax."""

import itertools
import json
import random
import re
import time

import pytest
from text.syntaxes import (
    DAY,
    FAMILIES,
    GEMMA,
    HERMES,
    LLAMA,
    M3,
    MUSE,
    NEXT,
    NOW,
    PLAIN,
    PLAN,
    TOOLS,
    XML,
    answer,
    every_family,
    pieces_of,
    reasoning,
    without_header,
)


def test_templates_show_their_syntax(jobs):
    found = jobs(*({"template": family.template} for family in FAMILIES.values()), {"template": PLAIN})
    assert [result["syntax"] for result in found] == [*FAMILIES, "hermes"]


@every_family
def test_reasoning_answer_and_calls(parse, family):
    thought, text = "Hm 🤔\n\n< so\n", "Look 😀 [here] <b>\n"
    assert parse(family, family.reply(thought, text, PLAN, NOW)) == [
        reasoning(thought),
        answer(text),
        PLAN,
        NOW,
    ]
    assert parse(family, family.reply(thought, "", NOW)) == [reasoning(thought), NOW]
    assert parse(family, family.reply("", text)) == [answer(text)]
    assert parse(family, "\n" + family.calls(PLAN) + "\n") == [PLAN]


@every_family
def test_the_prompt_may_begin_the_reply(parse, read, family):
    start = "<|user|>What is " + family.think[0] + "?<|stop|>" + family.turn
    opened, closed, rest = start + family.think[0], start + "".join(family.think), family.reply("", "b")
    assert parse(family, "a" + family.think[1] + rest, prompt=opened) == [reasoning("a"), answer("b")]
    assert parse(family, " a" + family.think[1] + rest, prompt=opened + "So") == [
        reasoning(" a"),
        answer("b"),
    ]
    assert parse(family, rest, prompt=start) == parse(family, rest, prompt=closed) == [answer("b")]
    assert parse(family, " <think>c", prompt=start + rest) == [answer(" <think>c")]
    assert read(family, "a\n", prompt=opened) == {
        "pieces": [["reasoning", "a\n"]],
        "stop": None,
        "reasoning": True,
    }


@every_family
def test_quoted_markers_are_text(parse, family):
    text = "Write " + family.think[0] + "this</think>[/THINK]."
    assert parse(family, family.reply("", text)) == [answer(text)]
    thought = without_header(family.calls(NOW))
    assert parse(family, family.reply(thought, "a")) == [reasoning(thought), answer("a")]
    has_escapes = family not in (GEMMA, M3)  # no string can hold the tokens that delimit theirs
    tags = [family.calls(PLAN) * has_escapes, "</tool_call>", '"}]', "</parameter>"]
    for arguments in {"tags": tags}, {"city": "a </parameter></atem:parameter> </tool_call> <|eom|>}"}:
        assert parse(family, family.calls(("plan", arguments), NOW)) == [("plan", arguments), NOW]


@every_family
def test_no_text_is_dropped(jobs, parse, family):
    whole = without_header(family.calls(("plan", {"city": "x", "days": 1})))
    unknown, broken = whole.replace("plan", "plot"), whole.replace("plan", "plan\n!")
    for text in unknown, broken:
        assert parse(family, "a\n\n" + text + " b") == [answer("a\n\n" + text + " b")]
    for form in {"tools": None}, {"tools": []}, {"choice": "none"}, {"tool": "now"}:
        assert parse(family, whole, **form) == [answer(whole)]
    starts = [whole[:size] for size in range(1, len(whole) - len(family.close) - 23 * (family is MUSE))]
    job = {"template": family.template, "tools": TOOLS, "long": True, "cut_off": True}
    results = jobs(*({**job, "reply": start.encode().decode("latin-1")} for start in starts))
    for start, cut_off in zip(starts, results, strict=True):
        assert [pieces_of(reading) for reading in cut_off["readings"]] == [[answer(start)]]


@every_family
def test_calls_that_are_not_taken_leave_the_others(parse, family):
    first, (kind, text), last = parse(family, family.calls(NOW, ("plot", {"x": "kept"}), PLAN))
    assert (first, kind, last) == (NOW, "answer", PLAN) and "plot" in text and "kept" in text
    first, (kind, text) = parse(family, family.calls(NOW, PLAN), single_call=True)
    assert (first, kind) == (NOW, "answer") and "Zürich" in text


@every_family
def test_the_schema_types_arguments(read, family):
    def typed(**arguments):
        [(_, _, text)] = read(family, family.calls(("plan", arguments)))["pieces"]
        return text

    assert (
        typed(days=230.0, price=2.0, stops=[{"km": 1e3}])
        == '{"days": 230, "price": 2.0, "stops": [{"km": 1000}]}'
    )
    assert typed(city="007", note="1.50", seat="1") == '{"city": "007", "note": "1.50", "seat": "1"}'
    assert typed(city="true", note=None, seat=2) == '{"city": "true", "note": null, "seat": 2}'
    assert (
        typed(city=75, days="4", rail="False", tags="[1]")
        == '{"city": "75", "days": 4, "rail": false, "tags": ["1"]}'
    )
    assert typed(city=' "a"\n', days="few", price=10**30) == json.dumps(
        {"city": ' "a"\n', "days": "few", "price": 10**30}
    )
    assert typed(city="", other={"a": [1.0]}) == '{"city": "", "other": {"a": [1.0]}}'


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        ("hermes", '<tool_call>{"arguments":{"days":1},"name":"plan"}</tool_call>', [("plan", {"days": 1})]),
        (
            "hermes",
            '<tool_call>{"name": "plan", "arguments": "{\\"days\\": 1.0}"}</tool_call>',
            [("plan", {"days": 1})],
        ),
        ("hermes", 'a\n<tool_call>{"name": "now"}</tool_call>\nb', [answer("a"), NOW, answer("\nb")]),
        ("hermes", '<tool_call>{<tool_call>{"name": "now"}</tool_call>', [answer("<tool_call>{"), NOW]),
        ("hermes", '<tool_call>{"name": "now",}</tool_call>', None),
        ("hermes", '<tool_call>{"name": "now", "arguments": [01]}</tool_call>', None),
        (
            "hermes",
            '<tool_call>{"name": "now", "arguments": {"a": ' + "[" * 300 + "]" * 300 + "}}</tool_call>",
            None,
        ),
        ("hermes", " \n", None),
        ("hermes", "\n<think>\n\n</think>\n\n\na", [answer("\na")]),
        (
            "qwen-xml",
            "<tool_call><function=plan><parameter=days>1</parameter></function></tool_call>",
            [("plan", {"days": 1})],
        ),
        ("mistral", "[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{}", [NOW]),
        ("mistral-list", '[TOOL_CALLS][{"name": "now", "arguments": {}, "id": "a1b2c3d4e"}]', [NOW]),
        ("glm", "<tool_call>plan\n<arg_key>days</arg_key>\n<arg_value>1</arg_value></tool_call>", [DAY]),
        ("harmony", '<|channel|>commentary to=functions.plan <|constrain|>json<|message|>{"days":1}', [DAY]),
        ("harmony", '<|channel|>analysis to=functions.plan code<|message|>{"days":1}', [DAY]),
        ("harmony", '<|channel|>final <|constrain|>json<|message|>{"days":1}', [answer('{"days":1}')]),
        ("gemma-4", '<|tool_call>call:plan{ "days": 1 }<tool_call|>', [DAY]),
        (
            "gemma-4",
            '<|tool_call>call:plan{$a-é b:[<|"|>"}\\n<|"|>,None],c:"}"}<tool_call|>',
            [("plan", {"$a-é b": ['"}\\n', None], "c": "}"})],
        ),
        ("gemma-4", "<|tool_call>call:plan{a,days:1}<tool_call|>", None),
        ("gemma-4", "<|tool_call>call:plan{city:Bern}<tool_call|>", None),
        (
            "minimax-m3",
            M3.calls(("plan", {"tags": [], "stops": [{}], "invoke": {"invoke": "a", "item": 1}})),
            [("plan", {"tags": [], "stops": [{}], "invoke": {"invoke": "a", "item": 1}})],
        ),
        ("minimax-m3", M3.calls(DAY).replace("</days>", "</city>"), None),
        ("llama3", '<|python_tag|>{"type": "function", "name": "now", "parameters": {}}', [NOW]),
        ("llama3", '{"name": "now", "age": 3} {"name": "now", "parameters": {}}', None),
        ("llama3", 'Say {"name": "now", "parameters": {}}', None),
        (
            "muse",
            f" to=commentary<|message|>a{NEXT} to=self<|message|>b{NEXT}<|message|>to=c<|eom|>",
            [answer("a"), reasoning("b"), answer("\n\nto=c")],
        ),
    ],
    ids=lambda value: value if value in list(FAMILIES) else "",
)
def test_variants(parse, name, reply, expected):
    assert parse(FAMILIES[name], reply) == (expected or [answer(reply)])


SIMPLE = ("plan", {"city": "x.c", "days": 9})
TAGS = r"<｜[\w▁]+｜>|</?｜DSML｜[^>]*>|<\|tool\w+\|>|</?(?:atem:|tool_call|function|parameter)[^>]*>"
TAGS += r"|</?(?:arg_|invoke|minimax:)[^>]*>|<\|tool_call>|\]<\]minimax\[>\[<[^>]*>"


@every_family
def test_whichever_tags_are_missing_no_argument_is_wrong(jobs, family):
    replies = []
    for whole in (family.calls(SIMPLE), family.calls(SIMPLE, ("plan", {"note": "n", "rail": True}))):
        tags = [found.span() for found in re.finditer(TAGS, whole)]
        openings = {span for span in tags if re.match(r"<[^/]*(parameter|arg_key)", whole[slice(*span)])}
        for gone in [*itertools.combinations(tags, 1), *itertools.combinations(tags, 2)]:
            between = whole[gone[0][1] : gone[-1][0]]
            merges = (
                len(gone) == 2
                and re.search("</(｜DSML｜ ?)?invoke>", whole[slice(*gone[0])])
                and between == "\n"
            )
            # Without its name a value is no argument, and two calls may become one that lacks nothing.
            if not openings & set(gone) and not merges:
                replies.append(
                    "".join(whole[at] for at in range(len(whole)) if not any(a <= at < b for a, b in gone))
                )
    job = {"template": family.template, "tools": TOOLS, "long": True}
    for reply, parsed in zip(
        replies, jobs(*({**job, "reply": reply.encode().decode("latin-1")} for reply in replies)), strict=True
    ):
        [reading] = parsed["readings"]
        calls = [piece for piece in pieces_of(reading) if piece[0] == "plan"]
        assert all(call in (SIMPLE, ("plan", {"note": "n", "rail": True})) for call in calls), reply
        assert "x.c" in json.dumps(reading), reply


@pytest.mark.parametrize(
    ("name", "missing"),
    [
        ("hermes", "<tool_call>"),
        ("hermes", "\n</tool_call>"),
        ("qwen-xml", "<tool_call>\n"),
        ("qwen-xml", "\n</tool_call>"),
        ("qwen-xml", "</function>\n"),
        ("qwen-xml", "\n</function>\n</tool_call>"),
        ("qwen-xml", "(?<=x.c\n)</parameter>\n"),
        ("qwen-xml", "(?<=9\n)</parameter>\n"),
        ("qwen-xml", "</parameter>\n"),
        ("muse", "<atem:function_calls>\n"),
        ("muse", "</atem:parameter>"),
        ("muse", "</atem:invoke>"),
        ("deepseek-v3.1", "<｜tool▁calls▁begin｜>"),
        ("deepseek-v3.2", "</｜DSML｜parameter>"),
        ("kimi-k2", r"<\|tool_call_end\|>"),
    ],
)
def test_a_call_whose_meaning_is_plain_is_recovered(parse, name, missing):
    family = FAMILIES[name]
    reply = re.sub(missing, "", family.reply("", "So.", SIMPLE))
    assert [(kind, value.strip() if kind == "answer" else value) for kind, value in parse(family, reply)] == [
        answer("So."),
        SIMPLE,
    ]


def test_an_opening_tag_within_a_value(parse):
    for value in [
        "Write <parameter=other> there",
        "a\n<parameter=days>\n1\n</parameter>, and so on",
        "a</function></tool_call>b",
    ]:
        assert parse(XML, XML.calls(("plan", {"city": value}))) == [("plan", {"city": value})]
    doubtful = XML.calls(("plan", {"city": "a\n<parameter=other>\nb"}))
    assert parse(XML, doubtful) == [answer(doubtful)]


@every_family
def test_reasoning_that_never_closes_may_end_with_calls(parse, family):
    calls = (
        without_header(family.calls(SIMPLE)) if family is not LLAMA else family.lead + family.calls(SIMPLE)
    )
    calls = calls.lstrip()
    start = family.think[0] + "I want it."
    assert parse(family, start + calls) == [reasoning("I want it."), SIMPLE]
    assert parse(family, start + calls + " No.") == [reasoning("I want it." + calls + " No.")]
    assert parse(family, start + calls, cut_off=True) == [reasoning("I want it." + calls)]
    unfinished = calls[: calls.index("x.c")]
    assert parse(family, start + unfinished + family.think[1] + family.calls(NOW)) == [
        reasoning("I want it." + unfinished),
        NOW,
    ]


def test_pythons_literals(parse):
    arguments = {
        "tags": ["red", "it's", 'a "b"\'\n\x07é'],
        "stops": [{"km": 1}],
        "rail": True,
        "note": None,
        "city": "['a']",
    }
    written = {
        key: value if key == "city" else repr(value) for key, value in arguments.items() if key != "note"
    }
    assert parse(XML, XML.calls(("plan", written | {"note": None}))) == [("plan", arguments)]
    assert parse(HERMES, f"<tool_call>{ {'name': 'plan', 'arguments': arguments}!r}</tool_call>") == [
        ("plan", arguments)
    ]


@every_family
def test_arguments_come_before_the_calls_end(jobs, family):
    reply = family.calls(("plan", {"days": 1, "city": 'A "long" <text>\n' * 40}))
    [parsed] = jobs({"template": family.template, "tools": TOOLS, "reply": reply.encode().decode("latin-1")})
    [[_, _, arguments]] = parsed["readings"][0]["pieces"]
    assert len(arguments) - 8 < parsed["streamed"] < len(arguments)


def test_an_answer_with_a_schema_holds_no_calls(parse):
    text = json.dumps({"a": "[TOOL_CALLS]now[ARGS]{}"})
    assert parse(FAMILIES["mistral"], text, schema={}) == [answer(text)]


def test_bytes_that_are_no_character_are_replaced(parse):
    assert parse(None, b"<think>\xff\xf0\x9f\x98\x80\xe2\x82a\0\xc3") == [
        answer("<think>\ufffd😀\ufffd\ufffda\0\ufffd")
    ]


def test_stop_strings_end_only_the_answer(read):
    reading = read(
        HERMES, HERMES.reply("a 🛑!", "a 🛑", ("plan", {"city": "🛑!"})) + "!aa 🛑!b", stops=["", "🛑!"]
    )
    assert pieces_of(reading) == [
        reasoning("a 🛑!"),
        answer("a 🛑"),
        ("plan", {"city": "🛑!"}),
        answer("!aa "),
    ]
    assert reading["stop"] == "🛑!"
    assert pieces_of(read(HERMES, HERMES.reply("", "a.", NOW), stops=".")) == [answer("a")]


def test_stop_strings_against_a_plain_search(jobs):
    chance = random.Random(1)

    def word(least, most):
        return "".join(chance.choices("ab", k=chance.randint(least, most)))

    cases = [{"reply": word(1, 30), "stops": [word(3, 7) for _ in range(3)]} for _ in range(100)]
    for case, parsed in zip(cases, jobs(*cases), strict=True):
        text, [reading] = case["reply"], parsed["readings"]
        found = [
            (text.find(stop) + len(stop), text.find(stop), stop) for stop in case["stops"] if stop in text
        ]
        _, start, stop = min(found, default=(0, len(text), None))
        assert ("".join(piece[1] for piece in reading["pieces"]), reading["stop"]) == (text[:start], stop)


def test_limits_of_stop_strings(jobs):
    lists = [["a" * 1024] * 64, ["a"] * 65, ["a", "a" * 1025], [1]]
    assert [parsed.get("error") for parsed in jobs(*({"reply": "b", "stops": stops} for stops in lists))] == [
        None,
        "there are 65 stop strings, but at most 64 are supported",
        "stop[1] has 1025 bytes, but at most 1024 are supported",
        "stop[0] must be a string",
    ]


def test_parsing_is_linear(read):
    """Each would take minutes if what is held were looked through again at each byte or marker."""
    value = "<tool_call><function=plan><parameter=city>"
    cases = [
        (HERMES, "", " "),
        (HERMES, "<tool_call>", "\n"),
        (HERMES, "", '<tool_call>{"a": "'),
        (XML, "", value),
        (XML, value, '</parameter>["'),
        (XML, value, '</parameter><parameter=a>["'),
        (MUSE, "a", "<atem:function_calls>"),
        (MUSE, "to=", "a"),
        (LLAMA, "{", "["),
    ]
    started = time.monotonic()
    for family, start, unit in cases:
        reply = start + unit * (300_000 // len(unit))
        assert read(family, reply, long=True, stops=[" " * 1023 + "!"])["pieces"] == [["answer", reply]]
    assert time.monotonic() - started < 30
