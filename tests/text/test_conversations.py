"""Rendering conversations with tool calls, through our templates and published ones."""

import json
import random
import re

import pytest
from support import SHARED, needs_shared
from text.syntaxes import (
    FAMILIES,
    FUSSY,
    HARMONY,
    HERMES,
    JSON,
    LLAMA,
    NOW,
    PLAIN,
    PLAN,
    PUBLISHED,
    TOOLS,
    XML,
    answer,
    calling,
    every_family,
    reasoning,
    result,
    say,
    without_header,
)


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
