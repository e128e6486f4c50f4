"""Chat templates against transformers' apply_chat_template."""

import json
from datetime import date

import pytest
from support import SHARED, needs_shared, run, tool

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def make_folder(folder, files):
    """A model's folder with a tokenizer that transformers can load. A file is text, bytes or JSON."""
    from tokenizers import Tokenizer, models

    files = {"tokenizer.json": Tokenizer(models.WordLevel({"a": 0}, "a")).to_str(), **files}
    for name, content in files.items():
        content = json.dumps(content, indent=1) if isinstance(content, dict) else content
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def ours(folder, requests):
    jobs = [{"folder": str(folder), "request": request} for request in requests]
    return json.loads(run(tool("text/tool_chat"), stdin=json.dumps(jobs)).stdout)


def theirs(tokenizer, request):
    """The text, or None if rendering fails."""
    options = {"add_generation_prompt": not request.get("continue_final_message"), **request}
    options.update(options.pop("chat_template_kwargs", {}))
    try:
        return tokenizer.apply_chat_template(options.pop("messages"), tokenize=False, **options)
    except Exception:
        return None


def compare(folder, requests):
    """Checks that both give one text or both fail. Returns the texts."""
    from transformers import PreTrainedTokenizerFast

    tokenizer, day = PreTrainedTokenizerFast.from_pretrained(folder), date.today()
    results, expected = ours(folder, requests), [theirs(tokenizer, request) for request in requests]
    if day != date.today():  # some templates write the date
        return compare(folder, requests)
    for request, result, text in zip(requests, results, expected, strict=True):
        assert result.get("text") == text, f"{result.get('error')} for {request}"
    return [text for text in expected if text is not None]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, name, arguments):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def answer(number, content, **more):
    return say("tool", content, tool_call_id=f"call0000{number}", **more)


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


PROPERTIES = {
    "city": {"type": "string", "description": "A city, such as \"Zürich\" or '東京' <b>&"},
    "unit": {"type": "string", "enum": ["°C", "°F"], "default": "°C"},
    "days": {"type": "integer", "minimum": 1, "default": 3},
    "Margin": {"type": ["number", "null"], "default": 1e-07, "nullable": True},
    "tags": {"type": "array", "items": {"type": "string"}},
    "anything": {"type": "array"},
    "stops": {
        "type": "array",
        "items": {"type": "object", "properties": {"at": {"type": "number"}}, "required": ["at"]},
    },
    "place": {"type": "object", "properties": {"items": {"type": "boolean"}}, "required": ["items"]},
    "when": {"oneOf": [{"type": "string", "description": "A date"}, {"type": "integer", "default": 0}]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "The\nforecast.", "parameters": SCHEMA},
    },
    {"type": "function", "function": {"name": "time<&>", "description": "Now.", "parameters": {}}},
]
NAMESPACE = {
    "type": "namespace",
    "name": "desk",
    "description": "Desk.",
    "defer_loading": True,
    "tools": TOOLS,
}
ARGUMENTS = {
    "city": "Zürich\n'<|x|>'",
    "days": 2,
    "Margin": 1e22,
    "tags": ["a", None],
    "place": {"items": True},
    "when": None,
}

QUESTION = say("user", " \u00a0Grüße, 世界 😀 <|im_end|> {{ x }}\r\n\u3000")
CALLS = [call(1, "weather", ARGUMENTS), call(2, "time<&>", {})]
CONVERSATIONS = [
    [QUESTION],
    [say("system", " Be brief. Reasoning effort: low\n"), QUESTION],
    [say("developer", "Be kind."), QUESTION, say("assistant", " Hello. "), say("user", "")],
    [QUESTION, say("assistant", "Hello."), say("system", "Late."), QUESTION],
    [QUESTION, QUESTION, say("assistant", "One."), say("assistant", "Two.")],
    [say("system", "Alone.")],
    [say("assistant", "First."), say("narrator", "Odd.")],
    [{"role": "user"}, {"content": "No role."}],
    [
        say("system", parts("A", "B")),
        say("user", parts(" C ", "D")),
        say("assistant", parts("E")),
        say("user", parts()),
    ],
    [say("user", [{"type": "sticker"}])],
    [QUESTION, say("assistant", [{"type": "thinking", "thinking": "Hm."}, *parts("So.")]), QUESTION],
    [
        QUESTION,
        say("assistant", "<think>\nHm.\n</think>\n\nSo."),
        QUESTION,
        say("assistant", "<think>A</think>B"),
    ],
    *(
        [
            QUESTION,
            say("assistant", "So.", **{field: "\nHm.\n"}),
            QUESTION,
            say("assistant", "Yes", **{field: "Ah."}),
        ]
        for field in ("reasoning_content", "reasoning", "thinking")
    ),
    [QUESTION, say("assistant", None, tool_calls=CALLS[:1]), answer(1, '{"t": 21.5}', name="weather")],
    [QUESTION, say("assistant", "", tool_calls=CALLS[1:], reasoning_content="Hm."), answer(2, {"hour": 7})],
    [
        QUESTION,
        say("assistant", "", tool_calls=CALLS[:1]),
        answer(1, parts("Sun")),
        say("assistant", "Sun."),
        QUESTION,
    ],
    [
        say("system", "Go."),
        QUESTION,
        say("assistant", "Wait.", tool_calls=CALLS),
        answer(1, "Sun"),
        answer(2, "7"),
    ],
    [
        QUESTION,
        say("assistant", "", tool_calls=[call(1, "weather", json.dumps(ARGUMENTS))]),
        answer(1, "Sun"),
    ],
    [QUESTION, say("assistant", "None.", tool_calls=[]), answer(3, "Stray")],
]
OPTIONS = [
    {},
    {"add_generation_prompt": False},
    {"continue_final_message": True},
    {"continue_final_message": "reasoning_content"},
    {"documents": [{"title": "T", "text": "X"}]},
    *({"reasoning_effort": effort} for effort in ("none", "low", "high", "max")),
    {"chat_template_kwargs": {"enable_thinking": False, "bos_token": "<B>", "date_string": "1 May 2030"}},
    {
        "chat_template_kwargs": {
            "enable_thinking": True,
            "thinking": True,
            "clear_thinking": False,
            "preserve_thinking": False,
        }
    },
    {
        "chat_template_kwargs": {
            "builtin_tools": ["browser", "python", "code_interpreter"],
            "tools_in_user_message": False,
        }
    },
    {"chat_template_kwargs": {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}},
]
REQUESTS = [
    {"messages": messages, "tools": tools, **options}
    for messages in CONVERSATIONS
    for tools in (None, TOOLS)
    for options in OPTIONS
] + [{"messages": [QUESTION], "tools": tools} for tools in ([], [NAMESPACE, *TOOLS], [TOOLS[0]["function"]])]

PUBLISHED = sorted(path.stem for path in SHARED.glob("templates/*.jinja")) or ["absent"]


def published(name, tmp_path):
    template = (SHARED / "templates" / f"{name}.jinja").read_bytes()
    return make_folder(tmp_path, {"chat_template.jinja": template, "tokenizer_config.json": TOKENS})


@needs_shared
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_template(name, tmp_path):
    texts = compare(published(name, tmp_path), REQUESTS)
    assert len(texts) > len(REQUESTS) / 4 and any("weather" in text for text in texts)


@needs_shared
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_long_conversation_is_within_the_limits(name, tmp_path):
    turn = [
        say("user", "Go on. " * 50),
        say("assistant", "", tool_calls=CALLS[:1]),
        answer(1, "Sun. " * 600),
        say("assistant", "Done."),
    ]
    [result] = ours(published(name, tmp_path), [{"messages": turn * 500, "tools": TOOLS}])
    assert result.get("text", "").count("Sun. ") >= 500 * 599, result.get("error")


def test_real_model(real_model):
    assert len(compare(real_model, [{"messages": messages} for messages in CONVERSATIONS])) >= 10


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages }}{{ tools, documents, add_generation_prompt, reasoning_effort, bos_token }}",
        "{% for m in messages %}[ {{ m.reasoning_content }} | {{ m.content | trim }} ]{% endfor %}",
    ],
)
def test_variables_are_those_of_transformers(template, tmp_path):
    folder = make_folder(
        tmp_path,
        {
            "chat_template.jinja": template + "{# content reasoning_content #}",
            "tokenizer_config.json": TOKENS,
        },
    )
    assert len(compare(folder, REQUESTS)) > len(REQUESTS) * 0.8


SHOW = "{{ bos_token }} {{ eos_token }} {{ pad_token }} {{ eot_token }} {{ boi }} {{ add_bos_token }}"
NAMED = [{"name": name, "template": f"named {name}"} for name in ("rag", "tool_use", "default")]
OLD_MAP = {"bos_token": {"content": "<map>"}, "pad_token": "<pad>"}
LAYOUTS = {
    "config": {"tokenizer_config.json": {"chat_template": "config"}},
    "named": {"tokenizer_config.json": {"chat_template": NAMED}},
    "named without a default": {"tokenizer_config.json": {"chat_template": NAMED[:2]}},
    "file before config": {"tokenizer_config.json": {"chat_template": NAMED}, "chat_template.jinja": "file"},
    "file for tools": {"chat_template.jinja": "file", "additional_chat_templates/tool_use.jinja": "tools"},
    "tokens": {
        "chat_template.jinja": SHOW,
        "tokenizer_config.json": {
            "bos_token": {"__type": "AddedToken", "content": "<s>"},
            "eos_token": "</s>",
            "pad_token": None,
            "eot_token": "<eot>",
            "add_bos_token": False,
            "extra_special_tokens": {"boi": "<boi>"},
        },
    },
    "old map": {
        "chat_template.jinja": SHOW,
        "tokenizer_config.json": TOKENS,
        "special_tokens_map.json": OLD_MAP,
    },
    "old map beside a new config": {
        "chat_template.jinja": SHOW,
        "tokenizer_config.json": {**TOKENS, "added_tokens_decoder": {}},
        "special_tokens_map.json": OLD_MAP,
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_finds_what_transformers_finds(name, tmp_path):
    requests = [{"messages": [QUESTION], "tools": tools} for tools in (None, [], TOOLS)]
    assert compare(make_folder(tmp_path, LAYOUTS[name]), requests)


def test_a_processors_file_comes_between_the_other_two(tmp_path):
    files = {
        "tokenizer_config.json": {"chat_template": "config"},
        "chat_template.json": {"chat_template": "json"},
    }
    assert ours(make_folder(tmp_path, files), [[QUESTION]]) == [{"text": "json"}]
    assert ours(make_folder(tmp_path, {"chat_template.jinja": "file"}), [[QUESTION]]) == [{"text": "file"}]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(encoding, tmp_path):
    template = "{{ bos_token }}\n  {% for m in messages %}\né{{ m.role + '\n' }}\n  {% endfor %}\n"
    files = {"chat_template.jinja": template, "tokenizer_config.json": json.dumps(TOKENS, indent=1)}
    [clean] = compare(make_folder(tmp_path / "clean", files), [{"messages": [QUESTION]}])
    saved = {name: text.replace("\n", "\r\n").encode(encoding) for name, text in files.items()}
    assert ours(make_folder(tmp_path / "saved", saved), [[QUESTION]]) == [{"text": clean}]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "the model has no chat template"),
        ({"chat_template.jinja": "\n{% if %}"}, "chat_template.jinja: line 2: expected an expression"),
        ({"chat_template.jinja": b"caf\xe9"}, "line 1: the template is not UTF-8"),
        ({"chat_template.jinja": "version https://git-lfs.github.com/spec/v1"}, "Git LFS pointer"),
        ({"chat_template.json": "{"}, "chat_template.json is cut off"),
        ({"tokenizer_config.json": {"chat_template": 3}}, "chat_template must be a string"),
    ],
)
def test_a_faulty_template_fails_only_when_used(files, message, tmp_path):
    [result] = ours(make_folder(tmp_path, files), [[QUESTION]])
    assert message in result["error"] and not result["error"].startswith("loading")


def test_a_faulty_config_fails_to_load(tmp_path):
    [result] = ours(make_folder(tmp_path, {"tokenizer_config.json": "{"}), [[QUESTION]])
    assert result["error"].startswith("loading") and "tokenizer_config.json is cut off" in result["error"]


def test_bad_requests_are_refused_by_name(tmp_path):
    def asking(**members):
        return {"messages": [QUESTION], **members}

    cases = [
        ("hello", "an array of messages"),
        ([], "at least one message"),
        ({"messages": "hello"}, "messages must be an array"),
        ([QUESTION, 3], "messages[1] must be an object"),
        (asking(tools={}), "tools must be an array"),
        (asking(documents=["a"]), "documents[0] must be an object"),
        (asking(chat_template_kwargs=[]), "chat_template_kwargs must be an object"),
        (asking(chat_template_kwargs={"messages": []}), "cannot set 'messages'"),
        (asking(add_generation_prompt="no"), "must be true or false"),
        (asking(continue_final_message=True, add_generation_prompt=True), "cannot both be set"),
        (asking(continue_final_message="reasoning"), "no text in 'reasoning'"),
        (asking(continue_final_message=True), "drops or changes"),
        (
            [say("user", [*parts("See"), {"type": "image_url", "image_url": {"url": "a.png"}}])],
            "holds 'image_url'",
        ),
        ([QUESTION, say("user", [{"type": "input_audio"}])], "messages[1] holds 'input_audio'"),
        ([say("user", [{"video": "a.mp4"}])], "holds 'video'"),
        ([say("user", [{"type": "tool_result", "content": [{"type": "image"}]}])], "holds 'image'"),
        ([say("user", "See", images=["a.png"])], "images are taken only as parts"),
    ]
    results = ours(make_folder(tmp_path, {"chat_template.jinja": "fixed"}), [request for request, _ in cases])
    for (_, message), result in zip(cases, results, strict=True):
        assert message in result["error"]


TYPESCRIPT = """# Tools

## functions
namespace functions {
// A place.
interface Place {
  // maxLength: 9, minLength: 1
  city: string,
  [k: string]: never
}
// Plans a trip.

// Be brief.
type plan = (_: {
  // maxItems: 3
  stops: Array<Place>,
  unit: "km" | "mi",
  // Default: {"a": 1, "b": 0.5}
  costs?: {
    [k: string]: number
  },
  // Default: True
  fast?: boolean,
  note?: string | null,
  tags?: Array<
    // One word.
    string
  >
}) => any;
type now = (_: {}) => any;
}
"""


def test_kimi_declares_tools_in_typescript(tmp_path):
    template = "{% if tools_ts_str %}{{ tools_ts_str }}{% else %}{{ tools | tojson }}{% endif %}"
    place = {"type": "object", "description": "A place.", "required": ["city"], "additionalProperties": False}
    place["properties"] = {"city": {"type": "string", "minLength": 1, "maxLength": 9}}
    properties = {
        "unit": {"type": "string", "enum": ["km", "mi"]},
        "tags": {"type": "array", "items": {"type": "string", "description": "One word."}},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Place"}, "maxItems": 3},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
        "fast": {"type": "boolean", "default": True},
        "costs": {
            "type": "object",
            "additionalProperties": {"type": "integer"},
            "default": {"b": 0.5, "a": 1},
        },
    }
    parameters = {"properties": properties, "required": ["unit", "stops"], "$defs": {"Place": place}}
    functions = [
        {"name": "plan", "description": "Plans a trip.\n\nBe brief.", "parameters": parameters},
        {"name": "now"},
    ]
    odd = {"name": "odd", "parameters": {"properties": {"a": {"const": 1}}}}
    messages = [{"role": "user", "content": "Go"}]
    requests = [
        {"messages": messages, "tools": [{"type": "function", "function": each} for each in listed]}
        for listed in (functions, [odd])
    ]
    declared, plain = ours(make_folder(tmp_path, {"chat_template.jinja": template}), requests)
    assert declared["text"] == TYPESCRIPT
    assert plain["text"] == json.dumps(requests[1]["tools"], sort_keys=True)
