"""What a request may say, and who may send one."""

import json
import os
import random
import socket

import jsonschema
import pytest
import tiny
from serving import CHAT, serving, user
from support import yoke, yoke_json

HELLO = {"messages": user("Hello"), "max_tokens": 2}
KEY = "open sesame"
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("llama", text=True, eos_token_id=259, max_position_embeddings=4096)


@pytest.fixture(scope="module")
def server(model):
    with serving(
        model, "--allowed-origins", "https://friend.test/,app://x", "--allowed-hosts", "box.test"
    ) as server:
        yield server


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"messages": None}, "messages is required"),
        ({"messages": []}, "at least one"),
        ({"messages": ["Hello"]}, "messages[0]"),
        ({"messages": [{"role": "king", "content": "Hello"}]}, "role"),
        ({"messages": user(7)}, "content"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 1e300}, "temperature"),
        ({"top_p": 2}, "top_p"),
        ({"xtc_threshold": 0.6}, "xtc_threshold"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"n": 0}, "n must"),
        ({"n": 129}, "128"),
        ({"seed": "x"}, "seed"),
        ({"stream": "yes"}, "stream"),
        ({"stop": [1]}, "stop"),
        ({"stop": ["x"] * 65}, "64"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"logit_bias": {"260": 1}}, "logit_bias"),
        ({"logit_bias": {"é" * 50 + "x": 1}}, "logit_bias"),
        ({"adapters": "folder"}, "adapters"),
        ({"draft_model": "folder"}, "draft_model"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"grammar": "root ::= 'a'"}, "grammar"),
        ({"tools": [{"type": "custom"}]}, "needs a name"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "other"}}}, "other"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": {"type": "array", "maxContains": 1}},
                }
            },
            "maxContains",
        ),
    ],
)
def test_a_bad_field_is_named(server, change, words):
    assert words in server.refusal(CHAT, HELLO | change)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (CHAT, "", "cut off"),
        (CHAT, "[]", "object"),
        (CHAT, b'{"a": "\xff"}', "not valid JSON"),
        (CHAT, '{"temperature": nan,}', "not valid JSON"),
        (CHAT, '{"a":' + "[" * 128 + "]" * 128 + "}", "limit of 128"),
        (CHAT, "[" * 100_000, "limit of 128"),
        ("/v1/completions", {"prompt": ""}, "empty"),
        ("/v1/completions", {"prompt": [260]}, "token id"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("/v1/responses", {"input": "a", "previous_response_id": "resp_1"}, "previous_response_id"),
        ("/v1/messages", {"messages": user("a")}, "max_tokens"),
        ("/v1/messages/count_tokens", {"messages": user(7)}, "content must be"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_body_is_explained(server, path, body, words):
    assert words in server.refusal(path, body)


def test_no_value_in_any_place_breaks_the_server(server):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    function = {
        "name": "f",
        "description": "d",
        "parameters": {"type": "object"},
        "input_schema": {"type": "object"},
        "strict": True,
    }
    part, shared = (
        {"type": "text", "text": "a"},
        {"model": "m", "max_tokens": 1, "max_output_tokens": 1, "logit_bias": {"1": 1}},
    )
    form = {"type": "json_schema", "schema": {"type": "null"}}
    bodies = {
        CHAT: {
            "messages": [
                *user([part]),
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "1", "content": "a"},
            ],
            "tools": [{"type": "function", "function": function}],
            "tool_choice": {"type": "function", "function": {"name": "f"}},
            **{
                "stop": ["x"],
                "stream_options": {"include_usage": True},
                "chat_template_kwargs": {"hint": "a"},
            },
        },
        "/v1/completions": {"prompt": [[1], "a"], "echo": True, "logprobs": 1, "response_format": form},
        "/v1/responses": {
            "input": [
                *user([part]),
                {"type": "reasoning", "summary": [part]},
                {"type": "function_call", "call_id": "1", **call["function"]},
                {"type": "function_call_output", "call_id": "1", "output": [part]},
            ],
            **{"tools": [{"type": "function", **function}], "tool_choice": {"type": "function", "name": "f"}},
            **{
                "instructions": "a",
                "text": {"format": form},
                "reasoning": {"effort": "low"},
                "include": ["a"],
            },
        },
        "/v1/messages": {
            "messages": [
                *user("a"),
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "a"},
                        {"type": "tool_use", "id": "1", "name": "f", "input": {}},
                    ],
                },
                *user(
                    [{"type": "tool_result", "tool_use_id": "1", "content": [part], "is_error": True}, part]
                ),
            ],
            **{"system": [part], "tools": [function], "tool_choice": {"type": "tool", "name": "f"}},
            **{"thinking": {"type": "enabled"}, "output_config": {"format": form}, "stop_sequences": ["x"]},
        },
    }

    def variations(value):
        yield from (None, True, -1, "\0", [], [None], {})
        for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
            for other in variations(value[key]):
                yield (
                    value | {key: other}
                    if isinstance(value, dict)
                    else [*value[:key], other, *value[key + 1 :]]
                )

    for path, body in bodies.items():
        server.json(path, body | shared)
        for other in variations(body | shared):
            response = server.fetch(path, json.dumps(other))
            assert response.status in (200, 400) and json.loads(response.text), other


def test_what_clients_also_send_changes_nothing(server):
    def text(body, path=CHAT):
        return server.json(path, body)["choices"][0]["message"]["content"]

    harmless = {
        "model": "../../other",
        "user": "me",
        "store": True,
        "tools": [],
        "stop": None,
        "top_k": -1,
        "max_tokens": 2.0,
    }
    saved = b"\xef\xbb\xbf" + json.dumps(HELLO, indent=2).replace("\n", "\r\n").encode()
    assert text(HELLO) == text(HELLO | harmless) == text(saved) == text(HELLO, "/chat/completions?beta=true")
    assert text(HELLO) == text(iter([saved[:9], saved[9:]]))


def test_routes_and_methods(server):
    assert "/v2" in server.refusal("/v2", status=404)
    assert (
        server.json("/v2", status=404, headers={"anthropic-version": "1"})["error"]["type"]
        == "not_found_error"
    )
    assert server.fetch(CHAT).headers["Allow"] == "POST" and "POST" in server.refusal(CHAT, status=405)
    assert server.fetch("/", method="HEAD").status == 200
    assert "gzip" in server.refusal(CHAT, HELLO, 415, headers={"Content-Encoding": "gzip"})


def test_a_body_has_a_limit(server):
    large = b" " * (32 << 20)
    assert "cut off" in server.refusal(CHAT, large)
    assert (
        "32 MiB" in server.refusal(CHAT, large + b" ", 413) == server.refusal(CHAT, iter([large, b" "]), 413)
    )


def test_connections_have_a_limit(server):
    connections = [socket.create_connection(("127.0.0.1", server.port), timeout=20) for _ in range(513)]
    assert connections[-1].recv(1) == b""
    connections[0].sendall(b"GET /health HTTP/1.0\r\n\r\n")
    assert b" 200 " in connections[0].recv(100)
    for connection in connections:
        connection.shutdown(socket.SHUT_WR)
        while connection.recv(1000):
            pass
        connection.close()


def test_other_sites_are_kept_out(server):
    for host in ("localhost:1", "[::1]:1", "127.0.0.1", "BOX.test:8080"):
        server.json("/status", headers={"Host": host})
    for host in (
        "stranger.test",
        "localhost.stranger.test",
        "127.0.0.1.stranger.test",
        "192.0.2.1",
        "x" * 999,
    ):
        assert "--allowed-hosts" in server.refusal("/", status=403, headers={"Host": host})
    for origin in (server.url, "https://friend.test", "app://x"):
        assert server.fetch(CHAT, HELLO, {"Origin": origin}).headers["Access-Control-Allow-Origin"] == origin
    for origin in (
        "https://stranger.test",
        "null",
        "http://127.0.0.1:1",
        "https://friend.test.stranger.test",
    ):
        for method in ("POST", "OPTIONS"):
            response = server.fetch(CHAT, HELLO, {"Origin": origin}, method)
            assert response.status == 403 and "Access-Control-Allow-Origin" not in response.headers
    asked = {"Origin": "app://x", "Access-Control-Request-Headers": "x-api-key"}
    response = server.fetch(CHAT, None, asked, "OPTIONS")
    assert (response.status, response.headers["Access-Control-Allow-Headers"]) == (204, "x-api-key")


@pytest.mark.parametrize("given", ["flag", "variable"])
def test_the_key(model, given):
    flags, variables = (
        (["--api-key", KEY], {}) if given == "flag" else (["--ranks", 2], {"YOKE_API_KEY": KEY})
    )
    with serving(model, *flags, env=os.environ | variables) as server:
        assert server.openai(KEY).models.list().data and server.anthropic(KEY).models.list().data
        for path in ("/status", "/metrics", "/v1/models", "/v2"):
            assert "required" in server.refusal(path, status=401)
        for wrong in ({"Authorization": f"Bearer {KEY}!"}, {"x-api-key": KEY[:-1]}):
            assert (
                server.json("/v1/messages", HELLO, 401, headers=wrong)["error"]["type"]
                == "authentication_error"
            )
        assert server.fetch("/health").status == server.fetch("/").status == 200 and KEY not in server.stderr


def test_bad_flags(model, server):
    def refusal(*flags, status=2):
        return yoke("serve", "--model", model, *flags, status=status, env={"YOKE_API_KEY": ""}).stderr

    assert "--no-api-key" in refusal("--host", "0.0.0.0")
    assert "empty" in refusal("--api-key", "")
    assert "--host" in refusal("--host", "no address")
    assert "--chat-template-args" in refusal("--chat-template-args", "[]")
    assert "--chat-template" in refusal("--chat-template", "absent.jinja", status=1)
    assert f"127.0.0.1:{server.port}" in refusal("--port", server.port, "--ranks", 2, status=1)


def test_flags_give_the_template_and_the_defaults(model, tmp_path):
    def said(server, **changes):
        return server.json(CHAT, {"messages": user("Hi"), "seed": 4, **changes})["choices"][0]["message"][
            "content"
        ]

    def continued(prompt):
        return yoke_json(
            "generate", "--model", model, "--ignore-chat-template", "-p", prompt, "--seed", 4, *sampling
        )["text"]

    sampling = ["--temp", 0.9, "--top-k", 30, "--max-tokens", 9, "--repetition-penalty", 1.3]
    (tmp_path / "own.jinja").write_text("{{ messages[-1].content }}{{ a }}{{ b }}")
    with serving(
        model,
        "--chat-template",
        tmp_path / "own.jinja",
        "--chat-template-args",
        '{"a": 1, "b": 2}',
        *sampling,
    ) as server:
        assert said(server, chat_template_kwargs={"b": 3}) == continued("Hi13") != said(server)
    plain = tiny.text_model(tmp_path / "plain")
    (plain / "chat_template.jinja").unlink()
    with serving(plain, *sampling) as server:
        assert said(server) == continued("USER: Hi\nASSISTANT:")
        assert said(server, role_mapping={"user": "Q ", "assistant": "A ", "stop": "."}) == continued(
            "Q Hi.A"
        )


def test_efforts_and_budgets_of_reasoning(model):
    template = """{% if reasoning_effort | default('low') not in ('low', 'xhigh') %}
        {{ raise_exception('No such effort') }}{% endif -%}
        {{ messages[0].content }}{{ reasoning_effort }}{{ thinking }}<assistant><think>"""

    def length(**request):
        return server.json(CHAT, HELLO | request)["usage"]["prompt_tokens"]

    with serving(model, "--chat-template", template) as server:
        for wanted, given in {"none": "lowFalse", "medium": "low", "high": "xhigh", "max": "xhigh"}.items():
            assert length(reasoning_effort=wanted) == length() + len(given)
        assert "No such effort" in server.refusal(CHAT, HELLO | {"reasoning_effort": "heroic"})
        letters = {str(token): 100 for token in range(64, 90)}
        request = HELLO | {
            "max_tokens": 20,
            "logit_bias": letters,
            "thinking": {"type": "enabled", "budget_tokens": 5},
        }
        thinking, text = server.json("/v1/messages", request)["content"]
        assert (len(thinking["thinking"]), len(text["text"])) == (5, 20 - 5 - len("</think>"))


def test_blocks_of_text_stay_apart(server):
    def count(content):
        return server.json("/v1/messages/count_tokens", {"messages": user(content)})["input_tokens"]

    assert count([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]) == count("a\n\nb")


def random_schema(chance, depth=0):
    def some(count):
        return [random_schema(chance, depth + 1) for _ in range(count)]

    low = chance.randrange(-50, 50)
    leaves = [
        {"type": "string", "minLength": chance.randrange(3), "maxLength": chance.randrange(3, 9)},
        {"type": "string", "pattern": "^[a-f]{2}-\\d{1,3}$"},
        {"type": "string", "format": "date"},
        {"type": "integer", "minimum": low, "exclusiveMaximum": low + chance.randrange(1, 999)},
        {"type": "number", "minimum": 0, "maximum": 1},
        {"type": ["boolean", "null"]},
        {"enum": chance.sample(["a", 'q"', "é🌞", 1, 12, None, [1], {"k": False}], 3)},
    ]
    kind = chance.randrange(4) if depth < 2 else 0
    if kind == 1:
        return {"type": "array", "items": some(1)[0], "minItems": chance.randrange(2), "maxItems": 3}
    if kind == 2:
        return {"anyOf": some(2)}
    if kind == 3:
        names = chance.sample(["a", "ab", "b c", "é"], 3)
        return {
            "type": "object",
            "properties": dict(zip(names, some(3), strict=True)),
            "required": names[1:],
            "additionalProperties": False,
        }
    return chance.choice(leaves)


def test_200_seeded_schemas_are_kept(server):
    replies = set()
    for seed in range(200):
        schema = random_schema(random.Random(seed))
        form = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
        [choice] = server.json(
            CHAT, HELLO | {"response_format": form, "seed": seed, "temperature": 1.5, "max_tokens": 3000}
        )["choices"]
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(
            json.loads(choice["message"]["content"]), schema, format_checker=jsonschema.FormatChecker()
        )
        replies.add(choice["message"]["content"])
    assert len(replies) > 150


def test_generate_takes_a_schema(model, tmp_path):
    schema = random_schema(random.Random(0))
    (tmp_path / "schema.json").write_bytes(
        b"\xef\xbb\xbf" + json.dumps(schema, indent=1).replace("\n", "\r\n").encode()
    )
    given, saved = (
        yoke_json("generate", "--model", model, "-m", 3000, "--json-schema", it)
        for it in (json.dumps(schema), tmp_path / "schema.json")
    )
    jsonschema.validate(json.loads(given["text"]), schema)
    assert (saved["text"], saved["finish_reason"]) == (given["text"], "stop")
    assert (
        "maxContains"
        in yoke("generate", "--model", model, "--json-schema", '{"maxContains": 1}', status=1).stderr
    )
