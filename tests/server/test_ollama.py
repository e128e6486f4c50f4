"""Ollama's API, through its official client."""

import json
import random
import re
import signal
import sys

import ollama
import pydantic
import pytest
import vision
from serving import ARGUMENTS, CHAT, CHAT_TOOLS, SPLITS, SUNNY, serving, user
from support import run

GREEDY = {"temperature": 0, "num_predict": 12}


class Verdict(pydantic.BaseModel):
    guilty: bool


def client_of(server, **options):
    return ollama.Client(server.url, trust_env=False, **options)


@pytest.fixture(scope="module", params=SPLITS)
def script(scripted, request):
    with serving(scripted, *SPLITS[request.param]) as server:
        yield server


@pytest.fixture(scope="module")
def server(endless):
    with serving(endless) as running:
        yield running


def openai_reply(server, messages, **fields):
    reply = server.json(CHAT, {"messages": messages, "max_tokens": 12} | fields)
    return reply["choices"][0]["message"]["content"]


def test_what_apps_ask_before_they_chat(script, scripted):
    client, status = client_of(script), script.json("/status")
    version = script.json("/api/version")["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)  # Copilot's least
    [listed], [loaded] = client.list().models, client.ps().models
    assert listed.model == loaded.name == f"{scripted}:latest" and re.fullmatch("[0-9a-f]{64}", listed.digest)
    assert listed.size == sum(rank["weights_bytes"] for rank in status["ranks"]) > loaded.size_vram == 0
    shown = client.show(listed.model)
    assert shown.details.family == shown.modelinfo["general.architecture"] == "llama"
    assert shown.modelinfo["llama.context_length"] == loaded.context_length == status["context"]
    assert shown.capabilities == ["completion", "tools"]
    assert client.generate(listed.model).done_reason == client.chat(listed.model).done_reason == "load"
    assert [part.done for part in client.chat(listed.model, [], stream=True)] == [True]


def test_a_model_that_reasons_says_so(scripted):
    template = "{% for m in messages %}<think>{{ m.reasoning_content }}</think>{{ m.content }}{% endfor %}"
    with serving(scripted, "--chat-template", template) as running:
        assert "thinking" in client_of(running).show("any").capabilities


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_a_call_and_its_result(script, stream):
    def chat(messages):
        reply = client_of(script).chat("any", messages, tools=CHAT_TOOLS, stream=stream)
        parts = list(reply) if stream else [reply]
        assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
        last = parts[-1]
        assert last.done_reason == "stop" and last.eval_count > 1 and last.prompt_eval_count > 1
        assert min(last.eval_duration, last.prompt_eval_duration) > 0
        assert last.total_duration == last.eval_duration + last.prompt_eval_duration
        return ollama.Message(
            role="assistant",
            content="".join(part.message.content for part in parts),
            thinking="".join(part.message.thinking or "" for part in parts),
            tool_calls=[call for part in parts for call in part.message.tool_calls or []],
        )

    called = chat(user("weather?"))
    assert (called.thinking.strip(), called.content.strip()) == ("Look it up.", "One moment.")
    assert [(call.function.name, call.function.arguments) for call in called.tool_calls] == [
        ("weather", ARGUMENTS)
    ]
    result = {"role": "tool", "tool_name": "weather", "content": "Sun"}
    assert chat([*user("weather?"), called, result]).content == SUNNY


def test_generate_streams_json_lines_by_default(script):
    response = script.fetch("/api/generate", {"prompt": "count", "options": {"stop": [", three"]}})
    lines = [json.loads(line) for line in response.text.splitlines()]
    assert response.getheader("Content-Type") == "application/x-ndjson"
    assert "".join(line["response"] for line in lines) == "one, two" and lines[-1]["done_reason"] == "stop"


def test_options_sample_as_openais_fields_do(server):
    client, chance = client_of(server), random.Random(0)
    choices = {
        "top_k": [3, 40],
        "top_p": [0.5],
        "min_p": [0.1],
        "repeat_penalty": [1.5],
        "repeat_last_n": [4, -1],
    }
    choices |= {"presence_penalty": [1.0], "frequency_penalty": [0.7]}
    messages = [{"role": "system", "content": "Be brief"}, *user("Hello")]
    for seed in range(12):
        fields = {name: chance.choice(values) for name, values in choices.items() if chance.random() < 0.5}
        fields |= {"seed": seed, "temperature": chance.choice([0.5, 1.5])}
        options = fields | {"num_predict": 12, "num_ctx": 8, "num_gpu": 99}
        chat = client.chat("any", messages, options=options, keep_alive="5m")
        generated = client.generate("any", "Hello", system="Be brief", options=options)
        assert chat.message.content == generated.response == openai_reply(server, messages, **fields)
        assert (chat.done_reason, chat.eval_count) == ("length", 12)


def test_a_raw_prompt_has_no_template(server):
    request = {"prompt": "Hello", "max_tokens": 12, "temperature": 0, "logprobs": 2}
    [expected] = server.json("/v1/completions", request)["choices"]
    parts = list(
        client_of(server).generate(
            "any", "Hello", raw=True, options=GREEDY, stream=True, logprobs=True, top_logprobs=2
        )
    )
    scores = [score for part in parts for score in part.logprobs or []]
    assert "".join(part.response for part in parts) == expected["text"]
    assert [score.logprob for score in scores] == expected["logprobs"]["token_logprobs"]
    assert {len(score.top_logprobs) for score in scores} == {2}


def test_a_reply_goes_on_from_its_start(server):
    begun = [*user("Hello"), {"role": "assistant", "content": "Well"}]
    reply = client_of(server).chat("any", begun, options=GREEDY).message.content
    assert reply == openai_reply(server, begun, temperature=0, continue_final_message=True)
    assert reply != openai_reply(server, begun, temperature=0)


def test_formats(server):
    client = client_of(server)
    judged = client.chat(
        "any", user("Well?"), format=Verdict.model_json_schema(), options={"num_predict": -2}
    )
    Verdict.model_validate_json(judged.message.content)
    assert client.generate("any", "Well?", format="json", options=GREEDY).response.lstrip().startswith("{")
    with pytest.raises(pydantic.ValidationError):
        Verdict.model_validate_json(client.generate("any", "Well?", format="", options=GREEDY).response)


def test_think_goes_to_the_template(endless):
    template = "{{ messages[0].content }}"
    template += "{{ 'a' if enable_thinking is false }}{{ 'bb' if reasoning_effort == 'low' }}"
    with serving(endless, "--chat-template", template) as running:
        replies = [
            client_of(running).chat("any", user("?"), think=think, options=GREEDY)
            for think in (True, False, "low")
        ]
    assert [reply.prompt_eval_count for reply in replies] == [1, 2, 3]


def test_images(vision_model, server):
    picture = vision.pictures("qwen3_5")[0]
    asked = {"prompt": "?", "images": [vision.encoded(picture)], "options": GREEDY}
    with serving(vision_model("qwen3_5", max_position_embeddings=4096)) as seeing:
        assert "vision" in client_of(seeing).show("any").capabilities
        expected = openai_reply(seeing, [vision.user(picture, "?")], temperature=0)
        assert client_of(seeing).generate("any", **asked).response == expected
    told = openai_reply(server, [vision.user(picture, "?")], temperature=0)
    assert (
        client_of(server).generate("any", **asked).response
        == told
        != openai_reply(server, user("?"), temperature=0)
    )


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("generate", {"suffix": "x"}, "suffix is not supported"),
        ("generate", {"context": [1]}, "context is not supported"),
        ("generate", {"template": "{{ .Prompt }}"}, "template is not supported"),
        ("generate", {"raw": True, "system": "x"}, "raw: system is not supported"),
        ("generate", {"prompt": 5}, "prompt must be"),
        ("generate", {"format": "yaml"}, "format must be"),
        ("generate", {"options": []}, "options must be"),
        ("generate", {"options": {"num_predict": "9"}}, "num_predict must be"),
        ("generate", {"options": {"mirostat": 1}}, "mirostat is not supported"),
        ("chat", {"messages": 5}, "messages"),
    ],
)
def test_refusals_name_their_cause(server, path, fields, cause):
    assert cause in server.json(f"/api/{path}", {"prompt": "Hello"} | fields, 400)["error"]


def test_a_client_cannot_manage_models_or_come_in_without_the_key(endless):
    with serving(endless, "--api-key", "secret") as running:
        with pytest.raises(ollama.ResponseError, match="an API key is required"):
            client_of(running).list()
        with pytest.raises(ollama.ResponseError, match="there is no route /api/pull"):
            client_of(running, headers={"Authorization": "Bearer secret"}).pull("some/model")


def test_a_stream_has_keep_alives_and_ends_with_its_error(endless):
    with serving(endless, "--drain-seconds", 0) as running:
        stream = client_of(running).generate("any", "x" * 300_000, stream=True)
        first = next(stream)
        assert (first.response, first.done) == ("", False)
        running.process.send_signal(signal.SIGTERM)
        with pytest.raises(ollama.ResponseError, match="shut down"):
            list(stream)
        running.finish(0)


@pytest.mark.full
def test_the_llm_app_lists_chats_and_embeds(scripted, embedder, tmp_path):
    with serving(scripted, "--served-model-name", "talker", "--models", f"embedder={embedder}") as running:
        variables = {"OLLAMA_HOST": running.url, "LLM_USER_PATH": str(tmp_path), "NO_PROXY": "127.0.0.1"}

        def llm(*words):
            return run(sys.executable, "-m", "llm", *words, env=variables, stdin="").stdout

        chatting, embedding = llm("models"), llm("embed-models")
        assert "talker" in chatting and "embedder" not in chatting and "embedder" in embedding
        assert llm("-m", "ollama/talker", "Now count").strip() == "one, two, three, four"
        expected = running.json("/v1/embeddings", {"input": "Hello"})["data"][0]["embedding"]
        assert json.loads(llm("embed", "-m", "ollama/embedder", "-c", "Hello")) == pytest.approx(expected)
