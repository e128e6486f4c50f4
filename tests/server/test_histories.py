"""Whatever an agent sends again at each turn, and the fields that other servers have."""

import base64
import json
import re

import pytest
import tiny
from hosts import eventually
from serving import CHAT, scripted_model, serving, user

MESSAGES, RESPONSES, COMPLETIONS = "/v1/messages", "/v1/responses", "/v1/completions"
LINES = [f'line {number} \\"é\\" \\ud83c\\udf1e\\n' for number in range(30)]
TEXT = json.loads('"' + "".join(LINES) + '"')
SCRIPTS = {
    "edit": ['<tool_call>{"name": "edit", "arguments": {"input": "', *LINES, '"}}</tool_call>'],
    "search": ['<tool_call>{"name": "tool_search", ', '"arguments": {"query": "maps"}}</tool_call>'],
    "break": ['<tool_call>{"name": "edit", "arguments": {"days": 1', "</tool_call>"],
}
EDIT = {"name": "edit", "parameters": {"type": "object", "properties": {"input": {"type": "string"}}}}
OTHER = {"name": "other", "description": "Draws maps", "parameters": {"type": "object"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
LEFT_OUT = "[Left out: content of the type image, which this model cannot read]"


def chat_tool(function):
    return {"type": "function", "function": function}


def claude_tool(function, **more):
    return {
        "name": function["name"],
        "description": function.get("description"),
        "input_schema": function["parameters"],
        **more,
    }


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    with serving(scripted_model(tmp_path_factory.mktemp("edits"), SCRIPTS)) as server:
        yield server


@pytest.fixture(scope="module")
def random_model(tiny_model):
    with serving(tiny_model("llama", text=True, ends=True, max_position_embeddings=4096)) as server:
        yield server


@pytest.fixture(scope="module")
def prompt_of(tiny_model):
    """Its template shows the conversation in the error, unless that is a probe of the template."""
    shown = tiny.TEMPLATE + "{{ enable_thinking }}"
    template = f"{{% set all %}}{shown}{{% endset %}}{{{{ raise_exception(all[-600:]) if show else all }}}}"
    with serving(tiny_model("llama", text=True), "--chat-template", template) as server:

        def prompt_of(path, body):
            variables = body.get("chat_template_kwargs", {}) | {"show": True}
            return server.refusal(path, body | {"max_tokens": 1, "chat_template_kwargs": variables}).replace(
                "\ufdd0", ""
            )

        yield prompt_of


def after_a_call(*results):
    call = {"type": "tool_use", "id": "t", "name": "edit", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t", "content": list(results)}
    return [*user("go"), {"role": "assistant", "content": [call]}, *user([result])]


def data_url(data):
    return "data:text/plain;base64," + base64.b64encode(data).decode()


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        (MESSAGES, {"messages": after_a_call(IMAGE)}, LEFT_OUT),
        (MESSAGES, {"messages": user([IMAGE, {"type": "text", "text": "What?"}])}, LEFT_OUT + "\n\nWhat?"),
        (
            MESSAGES,
            {"messages": after_a_call({"type": "tool_reference", "tool_name": "edit"})},
            "tool edit can be called",
        ),
        (
            MESSAGES,
            {
                "messages": user(
                    [{"type": "document", "title": "T", "source": {"type": "text", "data": "Words"}}]
                )
            },
            "T\n\nWords",
        ),
        (
            MESSAGES,
            {"messages": user([{"type": "document", "source": {"type": "base64", "data": "JVBERi0x"}}])},
            "type document",
        ),
        (
            MESSAGES,
            {
                "messages": after_a_call(
                    {
                        "type": "search_result",
                        "title": "T",
                        "source": "S",
                        "content": [{"type": "text", "text": "C"}],
                    }
                )
            },
            "T\n\nS\n\nC",
        ),
        (
            MESSAGES,
            {
                "messages": [
                    *user("a"),
                    {
                        "role": "assistant",
                        "content": [{"type": "server_tool_use"}, {"type": "text", "text": "b"}],
                    },
                    *user(None),
                ]
            },
            "<assistant>b<end><user><end>",
        ),
        (CHAT, {"messages": user([{"type": "image_url", "image_url": {"url": "data:,"}}])}, LEFT_OUT),
        (
            CHAT,
            {
                "messages": user(
                    [
                        {
                            "type": "file",
                            "file": {"filename": "a.txt", "file_data": data_url("é".encode("utf-16"))},
                        }
                    ]
                )
            },
            "a.txt\n\né",
        ),
        (
            CHAT,
            {
                "messages": [
                    {"role": "system", "content": None},
                    *user("a"),
                    {"role": "tool", "content": [IMAGE]},
                ]
            },
            LEFT_OUT,
        ),
        (
            CHAT,
            {
                "messages": [
                    {
                        "role": "assistant",
                        "tool_calls": [{"type": "custom", "custom": {"name": "edit", "input": "x"}}],
                    }
                ]
            },
            '{"input": "x"}',
        ),
        (CHAT, {"messages": user("half \ud83c")}, "half \ufffd"),
        (
            RESPONSES,
            {
                "input": [
                    *user("a"),
                    {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_image"}]},
                ]
            },
            LEFT_OUT,
        ),
        (
            RESPONSES,
            {
                "input": [
                    *user("a"),
                    {"type": "web_search_call"},
                    {"type": "item_reference", "id": "x"},
                    *user(None),
                ]
            },
            "<user>a<end><user><end>",
        ),
        (
            RESPONSES,
            {"input": [{"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}]},
            "<assistant>No",
        ),
        (
            RESPONSES,
            {"input": [{"type": "custom_tool_call", "call_id": "c", "name": "edit", "input": "x"}]},
            '{"input": "x"}',
        ),
        (
            RESPONSES,
            {"input": [*user("a"), {"type": "tool_search_output", "call_id": "c", "tools": []}]},
            "No tool was found",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_model_cannot_read_becomes_a_line_or_is_left_out(prompt_of, path, body, expected):
    assert expected in prompt_of(path, body)


@pytest.mark.parametrize("on", [False, True])
def test_every_spelling_of_the_thinking_switch(prompt_of, on):
    spellings = [{"enable_thinking": on}, {"think": on}, {"thinking": on}, {"reasoning": {"enabled": on}}]
    spellings += [
        {"thinking": {"type": "enabled" if on else "disabled"}},
        {"chat_template_kwargs": {"thinking": on}},
    ]
    spellings += [] if on else [{"reasoning": {"effort": "none"}}, {"reasoning_effort": "none"}]
    for spelling in spellings:
        assert prompt_of(CHAT, {"messages": user("go"), **spelling}).endswith(f"<assistant>{on}"), spelling


def test_claude_codes_billing_line_does_not_defeat_the_prefix_cache(random_model):
    for number in range(2):
        system = [
            {"type": "text", "text": text}
            for text in (f"x-anthropic-billing-header: cch={number};", "Be brief. " * 100)
        ]
        usage = random_model.json(MESSAGES, {"system": system, "messages": user("go"), "max_tokens": 1})[
            "usage"
        ]
    assert usage["cache_read_input_tokens"] >= 960


def test_hosted_tools_are_left_out_and_a_bound_may_be_any_integer(random_model):
    def length(path, body, *tools):
        usage = random_model.json(
            path, body | {"tools": list(tools), "max_tokens": 1, "max_output_tokens": 1}
        )["usage"]
        return usage.get("prompt_tokens") or usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)

    for path, body, hosted in [
        (RESPONSES, {"input": "go", "tool_choice": {"type": "web_search"}}, {"type": "web_search"}),
        (MESSAGES, {"messages": user("go")}, {"type": "web_search_20250305", "name": "web_search"}),
    ]:
        assert length(path, body, hosted) == length(path, body) == 5
    tools = [chat_tool({"name": "pay", "parameters": {"maximum": bound}}) for bound in (10**18, 10**30)]
    assert (
        length(CHAT, {"messages": user("go")}, tools[1])
        == length(CHAT, {"messages": user("go")}, tools[0]) + 12
    )


def test_a_deferred_tool_is_described_where_it_is_found(prompt_of):
    tools = [claude_tool(OTHER, defer_loading=True)]
    assert "Draws maps" not in prompt_of(MESSAGES, {"messages": user("go"), "tools": tools})
    found = after_a_call({"type": "tool_reference", "tool_name": "other"})
    assert re.search("can be called.\n.*Draws maps", prompt_of(MESSAGES, {"messages": found, "tools": tools}))
    hosted = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert "Draws maps" in prompt_of(MESSAGES, {"messages": user("go"), "tools": [*tools, hosted]})


def test_a_search_for_tools_and_a_call_of_what_it_found(script):
    tools = [
        {
            "type": "tool_search",
            "execution": "client",
            "description": "Finds tools",
            "parameters": {"type": "object"},
        }
    ]
    with script.openai().responses.stream(model="any", input="search", tools=tools) as stream:
        [search] = stream.get_final_response().output
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "maps"})
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [{"type": "function", **EDIT}]}
    history = [*user("search"), search.model_dump(exclude_none=True), found, *user("edit")]
    assert script.openai().responses.create(model="any", input=history, tools=tools).output[0].name == "edit"


def test_arguments_are_streamed_in_each_api(script):
    chat = script.openai().chat.completions
    with chat.stream(
        model="any", messages=user("edit"), tools=[chat_tool(EDIT | {"strict": False})]
    ) as stream:
        deltas = [
            event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"
        ]
        [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert len(deltas) > 20 and (call.function.name, json.loads(call.function.arguments)) == (
        "edit",
        {"input": TEXT},
    )

    with script.anthropic().messages.stream(
        model="any", messages=user("edit"), tools=[claude_tool(EDIT)], max_tokens=99
    ) as stream:
        assert sum(event.type == "input_json" for event in stream) > 20
        assert stream.get_final_message().content[0].input == {"input": TEXT}

    events = script.events(RESPONSES, {"input": "edit", "tools": [{"type": "function", **EDIT}]})
    deltas = [event["delta"] for event in events if event["type"] == "response.function_call_arguments.delta"]
    assert len(deltas) > 20 and json.loads("".join(deltas)) == {"input": TEXT}


def test_a_custom_tool_takes_any_text(script):
    custom = {"name": "edit", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}}
    with script.openai().responses.stream(
        model="any", input="edit", tools=[{"type": "custom", **custom}]
    ) as stream:
        deltas = [event.delta for event in stream if event.type == "response.custom_tool_call_input.delta"]
        [call] = stream.get_final_response().output
    assert len(deltas) > 20 and (call.type, call.name, call.input, "".join(deltas)) == (
        "custom_tool_call",
        "edit",
        TEXT,
        TEXT,
    )
    reply = script.openai().chat.completions.create(
        model="any", messages=user("edit"), tools=[{"type": "custom", "custom": {"name": "edit"}}]
    )
    assert reply.choices[0].message.tool_calls[0].custom.input == TEXT


def test_a_broken_call_is_never_valid(script):
    def streamed(cue, **more):
        choices = [
            event["choices"][0]
            for event in script.events(CHAT, {"messages": user(cue), "tools": [chat_tool(EDIT)], **more})
        ]
        calls = [
            call["function"]["arguments"]
            for choice in choices
            for call in choice["delta"].get("tool_calls", [])
        ]
        return (
            "".join(calls),
            "".join(choice["delta"].get("content", "") for choice in choices),
            choices[-1]["finish_reason"],
        )

    assert streamed("break") == ("", "".join(SCRIPTS["break"]), "stop")
    arguments, text, reason = streamed("edit", max_tokens=20)
    assert arguments.startswith('{"input": "line 0') and (text, reason) == (
        "".join(SCRIPTS["edit"][:20]),
        "length",
    )
    with pytest.raises(json.JSONDecodeError):
        json.loads(arguments)


def test_allowed_tools_limit_the_calls_but_not_the_prompt(script):
    def reply(*names):
        allowed = {"mode": "auto", "tools": [chat_tool({"name": name}) for name in names]}
        choice = {"type": "allowed_tools", "allowed_tools": allowed}
        return script.json(
            CHAT,
            {"messages": user("edit"), "tools": [chat_tool(EDIT), chat_tool(OTHER)], "tool_choice": choice},
        )

    allowed, refused = reply("edit"), reply("other")
    assert [each["choices"][0]["finish_reason"] for each in (allowed, refused)] == ["tool_calls", "stop"]
    assert allowed["usage"]["prompt_tokens"] == refused["usage"]["prompt_tokens"]


def test_the_sampler_fields_of_llama_cpp_and_vllm(random_model):
    def choice(**fields):
        return random_model.json(COMPLETIONS, {"prompt": "a", "max_tokens": 30, "logprobs": 0, **fields})[
            "choices"
        ][0]

    def ids(**fields):
        return [entry["id"] for entry in choice(**fields)["logprobs"]["content"]]

    plain = ids()
    assert (
        ids(repeat_penalty=3, repeat_last_n=9)
        == ids(repetition_penalty=3, repetition_context_size=9)
        != plain
    )
    assert ids(max_tokens=None, n_predict=4) == plain[:4]
    assert plain[0] not in ids(logit_bias=[[plain[0], False]])
    assert ids(stop_token_ids=[plain[3]]) == plain[: plain.index(plain[3])]
    assert len(ids(logit_bias={"259": 100}, min_tokens=5)) == 5
    assert set(ids(allowed_token_ids=[70, 71])) <= {70, 71}
    assert choice(guided_choice=["yes", "no"])["text"] in ("yes", "no")
    assert re.fullmatch(r"\d{3}-[ab]", choice(structured_outputs={"regex": r"\d{3}-[ab]"})["text"])
    assert json.loads(choice(json_schema={"enum": ["x", "y"]})["text"]) in ("x", "y")
    assert choice(allowed_token_ids=[70], stop="gg", include_stop_str_in_output=True)["text"] == "gg"
    assert ids(temperature=1, seed=2**64 - 5) == ids(temperature=1, seed=2**64 - 5)


def test_a_valid_key_is_enough_and_each_refusal_is_logged(scripted):
    foreign = {"Host": "tunnel.example", "Origin": "https://app.example"}
    with serving(scripted, "--api-key", "secret") as server:
        response = server.fetch("/v1/models", headers=foreign | {"Authorization": "Bearer secret"})
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, foreign["Origin"])
        assert server.fetch("/v1/models", headers=foreign, method="OPTIONS").status == 204
        assert server.fetch("/v1/models", headers=foreign | {"Authorization": "Bearer wrong"}).status == 403
        server.fetch("/x%0Ay", headers={"x-api-key": "secret"})
        server.fetch(CHAT, {}, {"x-api-key": "secret"})
        lines = [
            "GET /v1/models 403: this server does not answer",
            "GET /x y 404: there is no route /x y",
            f"POST {CHAT} 400: messages is required",
        ]
        eventually(lambda: all(line in server.stderr for line in lines))
