"""The official clients, which check every reply against their own types, on each split."""

import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from serving import ARGUMENTS, CHAT_TOOLS, FUNCTION, PARAMETERS, SPLITS, SUNNY, serving, user
from support import yoke_json

QUESTION = user("What is the capital of France?")
RESPONSE_TOOLS = [{"type": "function", "strict": False, **FUNCTION}]
MESSAGE_TOOLS = [{"name": "weather", "description": "The forecast", "input_schema": PARAMETERS}]
QUANTIZED = ["--quantize", "affine8"]


class Place(pydantic.BaseModel):
    country: Literal["France", "Peru"]
    large: bool


@pytest.fixture(scope="module", params=SPLITS)
def split(request):
    return SPLITS[request.param]


@pytest.fixture(scope="module")
def real(real_model, split):
    with serving(real_model, *QUANTIZED, *split, "--max-tokens", 10) as server:
        yield server


@pytest.fixture(scope="module")
def script(scripted, split):
    with serving(scripted, *split) as server:
        yield server


def test_chat_says_what_generate_does(real, real_model, split):
    alone = yoke_json(
        "generate", "--model", real_model, *QUANTIZED, *split, "-p", QUESTION[0]["content"], "-m", 10
    )
    reply = real.openai().chat.completions.create(
        model="any", messages=QUESTION, logprobs=True, top_logprobs=3
    )
    [choice] = reply.choices
    assert choice.message.content == alone["text"] and "Paris" in alone["text"]
    assert choice.finish_reason == alone["finish_reason"]
    assert reply.usage.prompt_tokens == alone["prompt_tokens"]
    assert [entry.id for entry in choice.logprobs.content] == alone["tokens"]
    for entry in choice.logprobs.content:
        assert [other.logprob for other in entry.top_logprobs][0] == entry.logprob <= 0
        assert bytes(entry.bytes).decode() == entry.token and len(entry.top_logprobs) == 3

    parts = user([{"type": "text", "text": QUESTION[0]["content"]}])
    options = {"logprobs": True, "top_logprobs": 3, "stream_options": {"include_usage": True}}
    with real.openai().chat.completions.stream(model="any", messages=parts, **options) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == alone["text"]
    assert streamed.choices[0].logprobs.model_dump() == choice.logprobs.model_dump()
    assert streamed.usage == reply.usage


def test_choices_follow_their_seeds(real):
    def texts(**options):
        reply = real.openai().chat.completions.create(
            model="any", messages=user("Name an animal."), temperature=1.5, max_completion_tokens=4, **options
        )
        return [choice.message.content for choice in reply.choices]

    three = texts(n=3, seed=5)
    assert len(set(three)) == 3 and texts(seed=7) == three[2:]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_stop_and_take_biases(real):
    create = real.openai(
        strict=False
    ).completions.create  # its type insists on a finish_reason in every chunk
    plain = create(model="any", prompt="The capital of France is", max_tokens=3, logprobs=1).choices[0]
    assert plain.text.startswith(" Paris") and "".join(plain.logprobs.tokens) == plain.text
    stopped = list(create(model="any", prompt="The capital of France is", stop="ris", stream=True))
    assert (
        "".join(chunk.choices[0].text for chunk in stopped) == " Pa"
        and stopped[-1].choices[0].finish_reason == "stop"
    )
    banned = {str(plain.logprobs.content[0]["id"]): -100}
    other = create(model="any", prompt="The capital of France is", max_tokens=1, logit_bias=banned).choices[0]
    assert other.text and "Paris" not in other.text


def test_responses_and_messages_say_the_same(real):
    system = "You are a careful geographer who answers briefly. " * 8
    response = real.openai().responses.create(model="any", instructions=system, input=QUESTION[0]["content"])
    assert "Paris" in response.output_text and response.usage.input_tokens_details.cached_tokens == 0
    with real.openai().responses.stream(model="any", instructions=system, input=QUESTION) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
    assert "".join(deltas) == response.output_text

    messages = real.anthropic().messages
    request = {"model": "any", "system": [{"type": "text", "text": system}], "messages": QUESTION}
    count = messages.count_tokens(**request).input_tokens
    with messages.stream(**request, max_tokens=10) as stream:
        assert "".join(stream.text_stream) == response.output_text
        usage = stream.get_final_message().usage
    assert count == response.usage.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    assert 0 < usage.input_tokens <= 64 and usage.output_tokens == response.usage.output_tokens


def test_a_reply_goes_on_from_its_start(real):
    begun = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    message = real.anthropic().messages.create(model="any", messages=begun, max_tokens=1)
    assert (message.content[0].text, message.stop_reason) == (" Paris", "max_tokens")


def test_every_api_gives_structured_output(real):
    client = real.openai()
    chat = client.chat.completions.parse(model="any", messages=QUESTION, response_format=Place, max_tokens=60)
    response = client.responses.parse(model="any", input=QUESTION, text_format=Place, max_output_tokens=60)
    message = real.anthropic().messages.parse(
        model="any", messages=QUESTION, output_format=Place, max_tokens=60
    )
    assert chat.choices[0].message.parsed == response.output_parsed == message.parsed_output
    assert chat.choices[0].message.parsed.country == "France"


def test_a_small_model_can_be_made_to_call(real):
    create = real.openai().chat.completions.create
    messages = user("How is the weather in Paris?")
    [choice] = create(
        model="any", messages=messages, tools=CHAT_TOOLS, max_tokens=99, tool_choice=CHAT_TOOLS[0]
    ).choices
    [call] = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and json.loads(call.function.arguments).keys() == {
        "city",
        "days",
    }
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    reply = create(model="any", messages=messages, tools=CHAT_TOOLS, tool_choice="none", max_tokens=2)
    assert reply.choices[0].message.content and reply.usage.prompt_tokens_details.cached_tokens >= 64


def test_models_and_errors_have_each_api_s_shape(real, real_model):
    name = str(real_model)
    assert [model.id for model in real.openai().models.list()] == [name]
    assert real.openai().models.retrieve(name).id == name
    assert [model.id for model in real.anthropic().models.list()] == [name]
    with pytest.raises(openai.NotFoundError):
        real.openai().models.retrieve("another")
    with pytest.raises(openai.BadRequestError) as refused:
        real.openai().chat.completions.create(model="any", messages=user("word " * 9000))
    assert refused.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError) as refused:
        real.anthropic().messages.create(model="any", messages=[], max_tokens=1)
    assert (
        refused.value.body["type"] == "error"
        and refused.value.body["error"]["type"] == "invalid_request_error"
    )


@pytest.mark.parametrize("streamed", [False, True])
def test_a_call_s_round_trip_through_chat(script, streamed):
    def ask(messages):
        completions = script.openai().chat.completions
        if not streamed:
            return completions.create(model="any", messages=messages, tools=CHAT_TOOLS).choices[0]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in completions.create(model="any", messages=messages, tools=CHAT_TOOLS, stream=True):
            state.handle_chunk(chunk)
        return state.get_final_completion().choices[0]

    messages = user("How is the weather?")
    choice = ask(messages)
    message, [call] = choice.message, choice.message.tool_calls
    assert (message.reasoning, message.reasoning_content, message.content) == ("Look it up.",) * 2 + (
        "One moment.",
    )
    assert choice.finish_reason == "tool_calls" and call.function.name == "weather"
    assert json.loads(call.function.arguments) == ARGUMENTS and "230.0" not in call.function.arguments
    messages += [message, {"role": "system", "content": "Be brief."}]
    choice = ask([*messages, {"role": "tool", "tool_call_id": call.id, "content": "Sun"}])
    assert (choice.message.content, choice.finish_reason) == (SUNNY, "stop")


@pytest.mark.parametrize("streamed", [False, True])
def test_a_call_s_round_trip_through_responses(script, streamed):
    def ask(items):
        responses = script.openai().responses
        if not streamed:
            return responses.create(model="any", input=items, tools=RESPONSE_TOOLS)
        with responses.stream(model="any", input=items, tools=RESPONSE_TOOLS) as stream:
            events = list(stream)
            assert [event.sequence_number for event in events] == list(range(len(events)))
            done = [event.item.id for event in events if event.type == "response.output_item.done"]
            assert done == [item.id for item in stream.get_final_response().output]
            return stream.get_final_response()

    items = user("How is the weather?")
    response = ask(items)
    reasoning, _, call = response.output
    assert (reasoning.content[0].text, response.output_text) == ("Look it up.", "One moment.")
    assert (call.name, json.loads(call.arguments), response.status) == ("weather", ARGUMENTS, "completed")
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sun"}
    assert ask([*items, *response.output, result]).output_text == SUNNY


@pytest.mark.parametrize("streamed", [False, True])
def test_a_call_s_round_trip_through_messages(script, streamed):
    def ask(history):
        messages, request = (
            script.anthropic().messages,
            {"model": "any", "max_tokens": 50, "tools": MESSAGE_TOOLS},
        )
        if not streamed:
            return messages.create(**request, messages=history)
        with messages.stream(**request, messages=history) as stream:
            return stream.get_final_message()

    history = user("How is the weather?")
    message = ask(history)
    thinking, text, call = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("Look it up.", "One moment.", "tool_use")
    assert (call.name, call.input) == ("weather", ARGUMENTS)
    history += [{"role": "assistant", "content": message.content}]
    message = ask(history + user([{"type": "tool_result", "tool_use_id": call.id, "content": "Sun"}]))
    assert (message.content[0].text, message.stop_reason) == (SUNNY, "end_turn")


def test_a_function_keeps_its_namespace(script):
    tools = [
        {
            "type": "namespace",
            "name": "sky",
            "description": "",
            "tools": [{"type": "function", "name": "look"}],
        }
    ]
    request = {"model": "any", "tools": tools, "parallel_tool_calls": False}
    [call] = script.openai().responses.create(**request, input="Hello", tool_choice="required").output
    assert (call.namespace, call.name, call.arguments) == ("sky", "look", "{}")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sun"}
    assert (
        script.openai().responses.create(**request, input=[*user("Hello"), call, result]).output_text == SUNNY
    )


def test_a_call_that_is_cut_off_is_text(script):
    question, rest = user("How is the weather?"), 'One moment.\n<tool_call>\n{"name": "wea'
    [choice] = (
        script.openai()
        .chat.completions.create(model="any", messages=question, tools=CHAT_TOOLS, max_tokens=7)
        .choices
    )
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (rest, None, "length")
    response = script.openai().responses.create(
        model="any", input=question, tools=RESPONSE_TOOLS, max_output_tokens=7
    )
    assert (response.output_text, response.incomplete_details.reason) == (rest, "max_output_tokens")
    message = script.anthropic().messages.create(
        model="any", messages=question, tools=MESSAGE_TOOLS, max_tokens=7
    )
    assert (message.content[-1].text, message.stop_reason) == (rest, "max_tokens")


def test_a_stop_sequence_is_named(script):
    message = script.anthropic().messages.create(
        model="any", messages=user("count"), stop_sequences=["x", "three"], max_tokens=9
    )
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        "one, two, ",
        "stop_sequence",
        "three",
    )
