"""Holding a model to each family's syntax."""

import json

import pytest
from text.syntaxes import (
    HERMES,
    LLAMA,
    NOW,
    PLAIN,
    TOOLS,
    XML,
    every_family,
    function,
    pieces_of,
    without_header,
)

STRICT = [{**each, "function": {**each["function"], "strict": True}} for each in TOOLS]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "string"}},
    "required": ["a"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def walk(jobs):
    """Random replies that the grammar allows, as (text, reasoning, answer, calls). The calls are valid."""
    from jsonschema import Draft202012Validator

    def walk(template, count=12, tools=TOOLS, **form):
        [walked] = jobs({"template": template, "tools": tools, "walks": count, **form})
        assert "error" not in walked, walked["error"]
        schemas = {each["function"]["name"]: each["function"].get("parameters", {}) for each in tools or []}
        replies = []
        for reply in walked["replies"]:
            pieces = pieces_of(reply["reading"])
            texts = [
                "".join(text for kind, text in pieces if kind == wanted) for wanted in ("reasoning", "answer")
            ]
            calls = [piece for piece in pieces if piece[0] in schemas]
            for name, arguments in calls:
                assert Draft202012Validator(schemas[name]).is_valid(arguments), reply["text"]
            replies.append((reply["text"], *texts, calls))
        return replies

    return walk


@every_family
def test_forced_calls(walk, family):
    replies = walk(family.template, 20, choice="required")
    assert all(calls and not text for _, _, text, calls in replies)
    assert {name for *_, calls in replies for name, _ in calls} == {"plan", "now"}
    assert any(len(calls) > 1 for *_, calls in replies) != family.single
    for _, _, text, calls in walk(family.template, choice="required", single_call=True):
        assert len(calls) == 1 and not text
    replies = walk(family.template, tool="plan", prompt=family.turn + family.think[0])
    assert all([name for name, _ in calls] == ["plan"] and not text for _, _, text, calls in replies)
    assert any(thought for _, thought, _, _ in replies)


@every_family
def test_a_schema_or_calls(walk, family):
    replies = walk(family.template, 30, schema=SCHEMA)
    assert all(not text if calls else list(json.loads(text)) == ["a"] for _, _, text, calls in replies)
    assert {bool(calls) for *_, calls in replies} == {False, True}
    for _, _, text, calls in walk(family.template, 6, schema=SCHEMA, choice="none"):
        assert list(json.loads(text)) == ["a"] and not calls


@every_family
def test_strict_tools_leave_the_model_the_choice(walk, family):
    opener = '"name": "now"' if family is LLAMA else without_header(family.calls(NOW))[:11]
    replies = walk(family.template, 30, tools=STRICT)
    assert {bool(calls) for *_, calls in replies} == {False, True}
    assert all(opener not in text for _, _, text, _ in replies + walk(family.template, choice="none"))


def test_reasoning_is_allowed_only_where_it_can_be(walk):
    assert any(thought for _, thought, _, _ in walk(HERMES.template, tools=None, schema=SCHEMA))
    closed = HERMES.turn + "".join(HERMES.think)
    for template, prompt in (HERMES.template, closed), (PLAIN, ""), (None, ""):
        assert all(
            json.loads(whole) for whole, *_ in walk(template, tools=None, schema=SCHEMA, prompt=prompt)
        )


@pytest.mark.parametrize("family", [HERMES, XML], ids=["json", "xml"])
def test_only_strict_tools_are_refused_for_their_schemas(jobs, walk, family):
    odd = function("odd", {"a": {"unevaluatedItems": False}}, ["a"])
    job = {"template": family.template, "choice": "required", "single_call": True, "walks": 3}
    loose, strict = jobs({**job, "tools": [odd]}, {**job, "tools": [{**odd["function"], "strict": True}]})
    assert [[name for name, _ in pieces_of(each["reading"])][-1] for each in loose["replies"]] == ["odd"] * 3
    assert "the strict tool 'odd'" in strict["error"] and "unevaluatedItems" in strict["error"]
    bare = [{"function": {"name": "now"}}]
    assert all(calls == [NOW] for *_, calls in walk(family.template, 3, tools=bare, tool="now"))


def test_forms_without_a_grammar_and_faulty_ones(jobs):
    job = {"template": XML.template, "tools": TOOLS, "walks": 1}
    for free in jobs(job, {**job, "single_call": True}, {**job, "tools": None, "choice": "none"}):
        assert free["replies"] is None and "error" not in free
    faults = {
        "the chosen tool 'plot' is not among": {"tool": "plot"},
        "there are no tools": {"tools": [], "choice": "required"},
        "a plain prompt": {"template": None, "choice": "required"},
        "tools[0] has no": {"tools": [{"function": {}}]},
        "cannot spell the name 'a>b'": {"tools": [function("f", {"a>b": {}})], "choice": "required"},
        "'minProperties'": {"tools": [{**function("f", {}, minProperties=1)["function"], "strict": True}]},
    }
    for fault, refused in zip(faults, jobs(*({**job, **form} for form in faults.values())), strict=True):
        assert fault in refused["error"]
