"""Each family's syntax for reasoning and tool calls, and the tools and messages that tests use."""

import json
import re
from dataclasses import dataclass

import pytest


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


def pieces_of(reading):
    return [
        (piece[1], json.loads(piece[2])) if piece[0] == "call" else tuple(piece)
        for piece in reading["pieces"]
    ]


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
