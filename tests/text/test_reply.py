"""Replies in each family's syntax: parsing them, rendering them back, and holding a model to them."""

import itertools
import json
import random
import re
import time
from dataclasses import dataclass

import pytest
from support import SHARED, needs_shared, run, tool


@dataclass
class Family:
    """A syntax as the Jinja that writes one call, of `name` and `arguments`, and the text around calls."""

    call: str
    open: str = ""
    between: str = ""
    close: str = ""
    lead: str = ""
    think: tuple[str, str] = ("<think>\n", "\n</think>\n\n")
    turn: str = "<|assistant|>\n"
    answer: str = ""
    commentary: str = ""
    macros: str = ""
    single: bool = False

    def calls(self, *calls):
        import jinja2

        environment = jinja2.Environment(keep_trailing_newline=True)
        environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
        write = environment.from_string(self.macros + self.call).render
        written = [
            write(name=name, arguments=arguments, index=i) for i, (name, arguments) in enumerate(calls)
        ]
        return self.open + self.between.join(written) + self.close

    def reply(self, reasoning, text, *calls):
        reply = self.think[0] + reasoning + self.think[1] if reasoning else ""
        if text:
            reply += (self.commentary if calls else self.answer) + text
        return reply + (self.lead * bool(text) + self.calls(*calls) if calls else "")

    @property
    def template(self):
        def say(text):
            return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"

        return (
            self.macros + "{% if tools %}<|tools|>{{ tools | tojson }}{% endif %}"
            "{% for m in messages %}{% if m.role != 'assistant' %}<|{{ m.role }}|>{{ m.content }}{% else %}"
            + say(self.turn)
            + f"{{% if m.reasoning_content %}}{say(self.think[0])}"
            + f"{{{{ m.reasoning_content }}}}{say(self.think[1])}"
            + "{% endif %}{% if m.content %}"
            + f"{{{{ {json.dumps(self.commentary)} if m.tool_calls else {json.dumps(self.answer)} }}}}"
            + "{{ m.content }}{% endif %}{% for c in m.tool_calls or [] %}"
            + "{% set name, arguments, index = c.function.name, c.function.arguments, loop.index0 %}"
            + f"{{% if not loop.first %}}{say(self.between)}{{% else %}}"
            + f"{{% if m.content %}}{say(self.lead)}{{% endif %}}{say(self.open)}{{% endif %}}"
            + self.call
            + f"{{% if loop.last %}}{say(self.close)}{{% endif %}}{{% endfor %}}"
            + "{% endif %}<|stop|>{% endfor %}"
            + f"{{% if add_generation_prompt %}}{say(self.turn)}{{% endif %}}"
        )


def each(parameter):
    bare = "{{ value if value is string else value | tojson }}"
    return "{% for key, value in arguments.items() %}" + parameter.replace("VALUE", bare) + "{% endfor %}"


def dsml(calls, space=""):
    invoke, parameter = f"｜DSML｜{space}invoke", f"｜DSML｜{space}parameter"
    opening = "<" + parameter + ' name="{{ key }}" string="{{ (value is string) | tojson }}">'
    call = "<" + invoke + ' name="{{ name }}">\n' + each(f"{opening}VALUE</{parameter}>\n") + f"</{invoke}>"
    return Family(call, f"<｜DSML｜{calls}>\n", "\n", f"\n</｜DSML｜{calls}>", "\n\n", TIGHT)


GEMMA_NOTATION = """{% macro write(value) %}
{%- if value is string %}<|"|>{{ value }}<|"|>
{%- elif value is mapping %}{{ '{' }}{% for key, member in value.items() %}{{ key }}:{{ write(member) }}
    {{- '' if loop.last else ',' }}{% endfor %}}
{%- elif value is sequence %}[{% for item in value %}{{ write(item) }}{{ '' if loop.last else ',' }}
    {%- endfor %}]
{%- elif value is boolean %}{{ value | tojson }}
{%- else %}{{ value }}{% endif %}{% endmacro %}"""
MM = "]<]minimax[>["
MINIMAX_NOTATION = """{% macro element(key, value) %}MM<{{ key }}>{{ write(value) }}MM</{{ key }}>
{%- endmacro %}{% macro write(value) %}
{%- if value is string %}{{ value }}
{%- elif value is mapping %}{% for key, member in value.items() %}{{ element(key, member) }}{% endfor %}
{%- elif value is sequence %}{% for item in value %}{{ element('item', item) }}{% endfor %}
{%- else %}{{ value | tojson }}{% endif %}{% endmacro %}""".replace("MM", MM)
HARMONY_NEXT = "<|end|><|start|>assistant"
JSON = "{{ arguments | tojson }}"
OBJECT = '{"name": "{{ name }}", "arguments": ' + JSON + "}"
TIGHT, BRACKETS, NEXT = ("<think>", "</think>"), ("[THINK]", "[/THINK]"), "<|eom|><|start|>assistant"
DEEPSEEK = {"open": "<｜tool▁calls▁begin｜>", "close": "<｜tool▁calls▁end｜>"}
FAMILIES = {
    "hermes": Family("<tool_call>\n" + OBJECT + "\n</tool_call>", between="\n", lead="\n"),
    "qwen-xml": Family(
        "<tool_call>\n<function={{ name }}>\n"
        + each("<parameter={{ key }}>\nVALUE\n</parameter>\n")
        + "</function>\n</tool_call>",
        between="\n",
        lead="\n\n",
    ),
    "mistral": Family("[TOOL_CALLS]{{ name }}[ARGS]" + JSON, think=BRACKETS),
    "mistral-list": Family(OBJECT, "[TOOL_CALLS] [", ", ", "]", think=BRACKETS),
    "muse": Family(
        ' to={{ name }}<|message|><atem:function_calls>\n<atem:invoke name="{{ name }}">\n'
        + each('<atem:parameter name="{{ key }}">VALUE</atem:parameter>\n')
        + "</atem:invoke>\n</atem:function_calls>",
        between=NEXT,
        lead=NEXT,
        think=(" to=self<|message|>", NEXT),
        turn="<|start|>assistant",
        answer=" to=user<|message|>",
        commentary=" to=commentary<|message|>",
    ),
    "deepseek-v3": Family(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ name }}\n```json\n"
        + JSON
        + "\n```<｜tool▁call▁end｜>",
        between="\n",
        **DEEPSEEK,
    ),
    "deepseek-v3.1": Family(
        "<｜tool▁call▁begin｜>{{ name }}<｜tool▁sep｜>" + JSON + "<｜tool▁call▁end｜>",
        think=TIGHT,
        **DEEPSEEK,
    ),
    "deepseek-v3.2": dsml("function_calls"),
    "deepseek-v4": dsml("tool_calls"),
    "deepseek-v4.1": dsml(" calls", " "),
    "kimi-k2": Family(
        "<|tool_call_begin|>functions.{{ name }}:{{ index }}<|tool_call_argument_begin|>"
        + JSON
        + "<|tool_call_end|>",
        open="<|tool_calls_section_begin|>",
        close="<|tool_calls_section_end|>",
        think=TIGHT,
    ),
    "glm": Family(
        "<tool_call>{{ name }}"
        + each("<arg_key>{{ key }}</arg_key><arg_value>VALUE</arg_value>")
        + "</tool_call>",
        think=TIGHT,
    ),
    "glm-4.5": Family(
        "<tool_call>{{ name }}{{ '\\n' }}"
        + each("<arg_key>{{ key }}</arg_key>\n<arg_value>VALUE</arg_value>\n")
        + "</tool_call>",
        between="\n",
        lead="\n",
        think=("<think>", "</think>\n"),
    ),
    "harmony": Family(
        " to=functions.{{ name }}<|channel|>commentary json<|message|>" + JSON,
        between=HARMONY_NEXT,
        lead=HARMONY_NEXT,
        think=("<|channel|>analysis<|message|>", HARMONY_NEXT),
        turn="<|start|>assistant",
        answer="<|channel|>final<|message|>",
        commentary="<|channel|>commentary<|message|>",
        single=True,
    ),
    "gemma-4": Family(
        "<|tool_call>call:{{ name }}{{ write(arguments) }}<tool_call|>",
        think=("<|channel>thought\n", "\n<channel|>"),
        macros=GEMMA_NOTATION,
    ),
    "minimax-m2": Family(
        '<invoke name="{{ name }}">\n'
        + each('<parameter name="{{ key }}">VALUE</parameter>\n')
        + "</invoke>",
        "<minimax:tool_call>\n",
        "\n",
        "\n</minimax:tool_call>",
        "\n",
    ),
    "minimax-m3": Family(
        MM + '<invoke name="{{ name }}">{{ write(arguments) }}' + MM + "</invoke>",
        MM + "<tool_call>\n",
        "\n",
        "\n" + MM + "</tool_call>",
        think=("<mm:think>", "</mm:think>"),
        macros=MINIMAX_NOTATION,
    ),
    "llama3": Family(
        OBJECT.replace('"arguments"', '"parameters"'), between="; ", lead="<|python_tag|>", single=True
    ),
}
HARMONY, GEMMA, M3 = (FAMILIES[name] for name in ("harmony", "gemma-4", "minimax-m3"))
HERMES, XML, MUSE, LLAMA = (FAMILIES[name] for name in ("hermes", "qwen-xml", "muse", "llama3"))
every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)

PUBLISHED = {
    "llama-3.1": "llama3",
    "qwen3": "hermes",
    "qwen3.5": "qwen-xml",
    "qwen3.8": "qwen-xml",
    "ministral-3": "mistral",
    "mistral-medium-3.5": "mistral",
    "muse-spark-open": "muse",
    "muse-glimmer": "muse",
    "deepseek-v3.1": "deepseek-v3.1",
    "deepseek-v3.2": "deepseek-v3.2",
    "deepseek-v4": "deepseek-v4",
    "kimi-k2": "kimi-k2",
    "glm-5.2": "glm",
    "gpt-oss": "harmony",
    "gemma-4": "gemma-4",
}
PLAIN = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
FUSSY = (
    "{% for m in messages %}"
    "{% if m.role != ['user', 'assistant'][loop.index0 % 2] or not m.content %}{{ raise_exception('no') }}"
    "{% endif %}<{{ m.role }}>{{ m.content }}</>{% endfor %}<assistant>"
)


def function(name, properties, required=(), **more):
    parameters = {"type": "object", "properties": properties, "required": list(required), **more}
    return {
        "type": "function",
        "function": {"name": name, "description": f"Does {name}", "parameters": parameters},
    }


STOP = {"type": "object", "properties": {"km": {"type": "integer"}}, "additionalProperties": False}
TOOLS = [
    function(
        "plan",
        {
            "city": {"type": "string"},
            "days": {"type": "integer"},
            "price": {"type": "number"},
            "rail": {"type": "boolean"},
            "tags": {"type": "array", "items": {"type": "string"}},
            "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}},
            "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "seat": {"enum": ["1", 2]},
        },
        ["city", "days"],
        **{"$defs": {"stop": STOP}, "additionalProperties": False},
    ),
    function("now", {}, additionalProperties=False),
]
PLAN = ("plan", {"city": 'Zürich "🌍"\n', "days": 3, "price": 0.1, "rail": True, "stops": [{"km": 7}]})
NOW, DAY = ("now", {}), ("plan", {"days": 1})


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Runs tool_reply, with a tokenizer of bytes, pieces of markup, and markers as added tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [
        '",',
        "\n<",
        '"}',
        '"]',
        "}}",
        "}]",
        ", ",
        '{"',
        "null",
        "\n</parameter>\n",
        "</atem:parameter>\n",
    ]
    pieces += [
        "</｜DSML｜parameter>\n",
        "</｜DSML｜ parameter>\n",
        "<｜DSML｜tool_calls>",
        "<｜DSML｜ calls>",
        "<minimax:tool_call>",
        "<atem:function_calls>",
        "<｜DSML｜function_calls>",
        '{"name": "now"',
    ]
    words = sorted(spell.alphabet()) + [spell.pre_tokenize_str(piece)[0][0] for piece in pieces]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = spell, decoders.ByteLevel()
    markers = r"<\|\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]+\]|</?(?:mm:)?think>|</?tool_call>"
    markers += r'|<\|"\|>|<\|\w+>|<\w+\|>|\]<\]minimax\[>\[|</?arg_\w+>'
    tokenizer.add_special_tokens(
        sorted(set(re.findall(markers, "".join(f.template for f in FAMILIES.values()) + "<|constrain|>")))
    )
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "<|stop|>"}')
    return lambda *jobs: json.loads(run(tool("text/tool_reply"), folder, stdin=json.dumps(jobs)).stdout)


def pieces_of(reading):
    return [
        (piece[1], json.loads(piece[2])) if piece[0] == "call" else tuple(piece)
        for piece in reading["pieces"]
    ]


@pytest.fixture(scope="module")
def read(jobs):
    """The one reading that a reply has, however it is cut."""

    def read(family, reply, **form):
        data = reply if isinstance(reply, bytes) else reply.encode()
        template = family.template if isinstance(family, Family) else family
        [result] = jobs({"template": template, "tools": TOOLS, "reply": data.decode("latin-1"), **form})
        assert "error" not in result, result["error"]
        [reading] = result["readings"]
        return reading

    return read


@pytest.fixture(scope="module")
def parse(read):
    return lambda family, reply, **form: pieces_of(read(family, reply, **form))


@pytest.fixture(scope="module")
def render(jobs):
    def render(template, messages, **request):
        [result] = jobs({"template": template, "request": {"messages": messages, **request}})
        assert "error" not in result, result["error"]
        return result["prompt"]

    return render


def answer(text):
    return ("answer", text)


def reasoning(text):
    return ("reasoning", text)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*calls, content=None, **more):
    """An assistant's message as OpenAI's clients send it."""
    listed = [
        {
            "id": f"call_{i}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for i, (name, arguments) in enumerate(calls)
    ]
    return say("assistant", content, tool_calls=listed, **more)


def result(index, content):
    return say("tool", content, tool_call_id=f"call_{index}")


def without_header(text):
    return re.sub(r" to=\w+<\|message\|>", "", text)


# Parsing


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


# Conversations


@every_family
def test_a_reply_renders_back_as_it_was(render, family):
    asked = [say("user", "Go")]
    message = calling(PLAN, NOW, content="Well\n", reasoning="Hm")
    prompt, later = (
        render(family.template, messages, tools=TOOLS) for messages in (asked, [*asked, message])
    )
    assert later.startswith(prompt + family.reply("Hm", "Well\n", PLAN, NOW) + "<|stop|>")


def test_a_template_without_tools_is_taught_them(render):
    messages = [
        say("user", "Go"),
        calling(PLAN, NOW, content="Well"),
        result(1, "noon"),
        result(0, {"ok": 0.1}),
    ]
    lesson, rest = render(PLAIN, [say("system", "Be brief."), *messages], tools=TOOLS).split("</>", 1)
    assert lesson.startswith("<system>Be brief.\n\n")
    assert all(json.dumps(each["function"]) in lesson for each in TOOLS)
    assert HERMES.calls(("TOOL_NAME", {"ARGUMENT_NAME": "VALUE"})) in lesson
    assert rest == render(PLAIN, messages, tools=[])
    assert rest == (
        f"<user>Go</><assistant>{HERMES.reply('', 'Well', PLAN, NOW)}</>"
        '<user><tool_response>\n{"ok": 0.1}\n</tool_response>\n'
        "<tool_response>\nnoon\n</tool_response></><assistant>"
    )


@every_family
def test_a_template_that_lists_no_tools_is_taught_its_own_syntax(render, family):
    prompt = render(family.template.replace("{{ tools | tojson }}", ""), [say("user", "Go")], tools=TOOLS)
    assert "Does plan" in prompt
    assert without_header(family.calls(("TOOL_NAME", {"ARGUMENT_NAME": "VALUE"}))) in prompt


def test_roles_are_changed_only_where_the_template_insists(render):
    parts = [{"type": "text", "text": "c"}, {"type": "text", "text": "d"}]
    messages = [say("developer", "a"), say("system", "b"), say("user", parts), say("user", "e")]
    messages += [say("assistant", None), say("system", "f"), say("user", "g"), say("system", "h")]
    assert render(PLAIN, messages) == (
        "<system>a</><system>b</><user>cd</><user>e</><assistant></><system>f</><user>g</><system>h</><assistant>"
    )
    assert (
        render(FUSSY, messages) == "<user>a\n\nb\n\ncd\n\ne</><assistant> </><user>f\n\ng\n\nh</><assistant>"
    )
    dropping = PLAIN.replace("in messages", "in messages if m.role != 'system' or m is sameas messages[0]")
    assert render(dropping, messages) == (
        "<system>a\n\nb</><user>cd</><user>e</><assistant></><user>f\n\ng\n\nh</><assistant>"
    )
    assert render(FUSSY, [say("assistant", "a"), say("assistant", "b"), result(0, "c")]) == (
        "<user> </><assistant>a\n\nb</><user><tool_response>\nc\n</tool_response></><assistant>"
    )


def test_arguments_become_what_the_template_takes(render):
    texts = ['{"a":0.1}', {"a": 0.1}, "", None, '{"a', "[1]"]
    calls = [{"function": {"name": "now", "arguments": text}} for text in texts]
    expected = [{"a": 0.1}, {"a": 0.1}, {}, {}, {"arguments": '{"a'}, {"arguments": "[1]"}]
    for template in HERMES.template, HERMES.template.replace(JSON, "{{ '' + arguments }}"):
        prompt = render(template, [say("user", "Go"), say("assistant", None, tool_calls=calls)], tools=TOOLS)
        assert HERMES.calls(*(("now", arguments) for arguments in expected)) in prompt


def test_ids_and_names_of_results(render):
    messages = [say("user", "Go"), *[calling(PLAN, NOW), result(1, "b"), say("tool", "a")] * 2]

    def rendered(name, shown):
        template = FAMILIES[name].template.replace("{% if loop.last %}", shown + "{% if loop.last %}")
        template = template.replace(
            "|>{{ m.content }}", "|>{{ m.content }} {{ m.name }} {{ m.tool_call_id }}"
        )
        prompt = render(template, messages, tools=TOOLS)
        results = re.findall(r"<\|tool\|>(\w \w+) (.*?)<", prompt)
        assert [text for text, _ in results] == ["a plan", "b now"] * 2
        assert not shown or re.findall(r"\((.*?)\)", prompt) == [id for _, id in results]
        return [id for _, id in results]

    assert rendered("hermes", "({{ c.id }})") == ["call_0", "call_1"] * 2
    assert len({id for id in rendered("mistral", "({{ c.id }})") if re.fullmatch("[a-zA-Z0-9]{9}", id)}) == 4
    assert rendered("kimi-k2", "") == ["functions.plan:0", "functions.now:1"] * 2
    assert rendered("kimi-k2", "({{ c.id }})")[2:] == ["functions.plan:2", "functions.now:3"]


def test_a_template_of_single_calls_gets_them_one_by_one(render):
    template = LLAMA.template.replace(
        "{% if not loop.first %}", "{% if not loop.first %}{{ raise_exception('') }}"
    )
    prompt = render(
        template, [say("user", "Go"), calling(PLAN, NOW), result(0, "a"), result(1, "b")], tools=TOOLS
    )
    turns = [
        f"{LLAMA.turn}{LLAMA.calls(call)}<|stop|><|tool|>{text}<|stop|>"
        for call, text in [(PLAN, "a"), (NOW, "b")]
    ]
    assert prompt.endswith("".join(turns) + LLAMA.turn)


def test_a_template_that_writes_calls_only_for_null_content(jobs, render):
    family = FAMILIES["deepseek-v3"]
    template = family.template.replace("in m.tool_calls or []", "in m.tool_calls or [] if m.content is none")
    assert jobs({"template": template})[0]["syntax"] == "deepseek-v3"
    prompt = render(template, [say("user", "Go"), calling(NOW, content="Well"), result(0, "a")], tools=TOOLS)
    assert "Well" in prompt and family.calls(NOW) in prompt


def test_a_template_that_insists_on_a_question_gets_a_blank_one(render):
    asks = "{% if not messages | selectattr('role', 'eq', 'user')"
    asks += " | rejectattr('content', 'in', '<tool_response>r') | list %}"
    template = asks + "{{ raise_exception('no') }}{% endif %}" + PLAIN
    assert render(template, [say("system", "a")]) == "<system>a</><user> </><assistant>"
    assert (
        render(template, [say("user", "<tool_response>r")])
        == "<user> </><user><tool_response>r</><assistant>"
    )


def test_a_big_integer_keeps_its_digits(render):
    call = ("plan", {"days": 12345678901234567890123, "stops": [{"km": -(2**63) - 1}]})
    for family in (HERMES, XML):
        assert family.calls(call) in render(family.template, [say("user", "Go"), calling(call)], tools=TOOLS)


def test_faulty_messages_are_named(jobs):
    faults = {
        "messages[1]: role must be": say("robot", "a"),
        "messages[1]: content must be": say("user", [{"type": "file"}]),
        "messages[1] holds 'image_url'": say("user", [{"type": "image_url", "image_url": {}}]),
        "messages[1]: tool_calls must be an array": say("assistant", "", tool_calls={}),
        "messages[1]: tool_calls[0] has no": say("assistant", "", tool_calls=[{"function": {}}]),
        "messages[1] must be an object": "a",
    }
    results = jobs(
        *({"template": PLAIN, "request": [say("user", "a"), message]} for message in faults.values())
    )
    for fault, refused in zip(faults, results, strict=True):
        assert refused["error"].startswith(fault)


# Published templates


def published(name):
    return (SHARED / "templates" / f"{name}.jinja").read_text()


@needs_shared
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_templates_write_what_is_parsed(jobs, render, parse, name):
    template, asked = published(name), [say("user", "Go")]
    assert jobs({"template": template})[0]["syntax"] == PUBLISHED[name]
    options = {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": name != "deepseek-v3.1"}}
    calls = [PLAN] if name in ("llama-3.1", "gpt-oss") else [PLAN, NOW]
    thought = "" if name in ("llama-3.1", "deepseek-v3.1", "kimi-k2") else "Hm, so."
    text = "" if name in ("llama-3.1", "muse-glimmer", "gpt-oss", "gemma-4") else "Well."
    prompt = render(template, asked, **options)
    assert "Does plan" in prompt
    for message, expected in [
        (
            calling(*calls, content=text, reasoning_content=thought),
            [reasoning(thought), answer(text), *calls],
        ),
        (
            say("assistant", "Yes.", reasoning_content=thought),
            [reasoning("" if name == "gemma-4" else thought), answer("Yes.")],
        ),
    ]:
        later = render(template, [*asked, message], add_generation_prompt=False, **options)
        assert later.startswith(prompt)
        ends = r"<[|｜](stop|eot|eot_id|im_end|end▁of▁sentence|call|return)[|｜]>|<turn\|>|<\|tool_response>"
        reply = re.sub(f"({ends})\n?$", "", later[len(prompt) :])
        assert parse(template, reply, prompt=prompt) == [piece for piece in expected if piece[1] != ""]


@needs_shared
def test_gpt_oss_takes_reasoning_and_text_before_a_call(render):
    message = calling(NOW, content="Well.", reasoning_content="Hm.")
    prompt = render(published("gpt-oss"), [say("user", "Go"), message, result(0, "noon")], tools=TOOLS)
    assert HARMONY.reply("Hm.\n\nWell.", "", NOW) + "<|call|>" in prompt


@needs_shared
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_templates_take_what_clients_send(jobs, name):
    chance, conversations = random.Random(name), []
    for _ in range(12):
        words = (f"word{number}x" for number in range(100))
        messages = []
        for role in [*chance.choices(["system", "developer", "user", "assistant", "calls"], k=6), "user"]:
            if role == "calls":
                calls = [("plan", {"city": next(words)}) for _ in range(chance.randint(1, 2))]
                # gpt-oss takes such text for reasoning, which it drops once an answer has followed.
                text = chance.choice([None, next(words)]) if name != "gpt-oss" else None
                messages.append(calling(*calls, content=text))
                messages += [result(i, [{"type": "text", "text": next(words)}]) for i in range(len(calls))]
            else:
                messages.append(say(role, next(words)))
        conversations.append({"messages": messages, "tools": chance.choice([TOOLS, None])})
    results = jobs(*({"template": published(name), "request": request} for request in conversations))
    for request, rendered in zip(conversations, results, strict=True):
        assert "error" not in rendered, (rendered["error"], request)
        assert all(word in rendered["prompt"] for word in re.findall(r"word\d+x", json.dumps(request))), (
            request
        )


# Grammars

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
