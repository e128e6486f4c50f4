"""Images in each API, through the official clients, and what the server refuses to read."""

import base64
import functools
import http.server
import threading

import pytest
import vision
from serving import CHAT, serving
from support import SHARED, needs_shared
from vision import data_url, encoded, user

LARGE, SMALL = vision.pictures("qwen3_5")
GREEDY = {"model": "any", "temperature": 0}
SCHEMA = {"type": "object", "properties": {}}
CALL = {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": "{}"}}
CALLED = [{"role": "user", "content": "Look"}, {"role": "assistant", "content": "", "tool_calls": [CALL]}]


@pytest.fixture(scope="module")
def model(vision_model):
    return vision_model("qwen3_5", max_position_embeddings=4096)


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "--ranks", 2) as running:
        yield running


def reply_to(server, *messages, **more):
    reply = server.json(CHAT, {"messages": messages, "max_tokens": 12} | GREEDY | more)
    return reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]


def named(url):
    return {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "?"}],
    }


def block(image):
    data = base64.b64encode(encoded(image)).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def through_anthropic(server, messages, **more):
    reply = server.anthropic().messages.create(
        messages=messages, max_tokens=12, model="any", extra_body={"temperature": 0}, **more
    )
    assert server.anthropic().messages.count_tokens(messages=messages, model="any", **more).input_tokens == (
        tokens := reply.usage.input_tokens + (reply.usage.cache_read_input_tokens or 0)
    )
    return reply.content[0].text, tokens


def through_responses(server, items, **more):
    reply = server.openai().responses.create(input=items, max_output_tokens=12, **GREEDY, **more)
    return reply.output_text, reply.usage.input_tokens


def test_every_api_gives_the_same_reply(server):
    expected = reply_to(server, user(LARGE, "Which?", SMALL))
    assert expected != reply_to(server, user(SMALL, "Which?", LARGE))
    chat = server.openai().chat.completions.create(
        messages=[user(LARGE, "Which?", SMALL)], max_tokens=12, **GREEDY
    )
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == expected
    blocks = [block(LARGE), {"type": "text", "text": "Which?"}, block(SMALL)]
    assert through_anthropic(server, [{"role": "user", "content": blocks}]) == expected
    parts = [
        {"type": "input_image", "image_url": data_url(image), "detail": "auto"} for image in [LARGE, SMALL]
    ]
    parts.insert(1, {"type": "input_text", "text": "Which?"})
    assert through_responses(server, [{"role": "user", "content": parts}]) == expected
    ollama = {"role": "user", "content": "?", "images": [block(LARGE)["source"]["data"]]}
    assert reply_to(server, ollama) == reply_to(server, user(LARGE, "?"))


def test_a_tools_result_may_hold_images(server):
    def in_each_api(image):
        result = {"role": "tool", "tool_call_id": CALL["id"], "content": user(image)["content"]}
        used = {"type": "tool_use", "id": CALL["id"], "name": "look", "input": {}}
        returned = {"type": "tool_result", "tool_use_id": CALL["id"], "content": [block(image)]}
        call = {"type": "function_call", "call_id": CALL["id"], **CALL["function"]}
        output = [{"type": "input_image", "image_url": data_url(image)}]
        return {
            reply_to(server, *CALLED, result),
            through_anthropic(
                server,
                [
                    CALLED[0],
                    {"role": "assistant", "content": [used]},
                    {"role": "user", "content": [returned]},
                ],
            ),
            through_responses(
                server,
                [CALLED[0], call, {"type": "function_call_output", "call_id": CALL["id"], "output": output}],
            ),
        }

    [(large, tokens)], [(small, fewer)] = in_each_api(LARGE), in_each_api(SMALL)
    assert large != small and tokens - fewer == 11 * 7 - 3 * 5


def test_base64_as_clients_write_it(server):
    file = encoded(LARGE, "JPEG") + b"\0" * (1 - len(encoded(LARGE, "JPEG")) % 3 + 3)
    spellings = [
        base64.encodebytes(file),
        base64.urlsafe_b64encode(file),
        base64.b64encode(file).rstrip(b"="),
    ]
    replies = {reply_to(server, named("data:image/jpg;base64," + text.decode())) for text in spellings}
    assert replies == {reply_to(server, user(file, "?"))}


def test_an_image_token_in_a_users_text_stays_text(server):
    written = vision.TOWERS["qwen3_5"].written
    assert (
        reply_to(server, user(LARGE, written))[1] == reply_to(server, user(LARGE, "x"))[1] + len(written) - 1
    )


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (data_url(encoded(LARGE, "JPEG")[:900]), "image 2: it is a damaged or unsupported JPEG file"),
        (data_url(encoded(LARGE, "TIFF")), "image 2: it is TIFF, but must be JPEG, PNG, WebP or GIF"),
        ("data:image/png;base64,not*base64", "image 2: its base64 is malformed"),
        ("data:image/svg+xml,<svg/>", "image 2: its data URL is not in base64"),
        (None, "image 2: it has neither data nor a URL"),
    ],
    ids=["cut", "tiff", "base64", "plain", "none"],
)
def test_a_bad_image_is_named_with_the_reason(server, second, words):
    messages = [user(SMALL, "One"), {"role": "assistant", "content": "Yes"}, named(second)]
    for path in CHAT, "/v1/messages":
        assert words in server.refusal(path, {"messages": messages, "max_tokens": 1})


def test_images_beyond_the_context_are_refused_without_decoding_them(server):
    assert "context" in server.refusal(CHAT, {"messages": [user(*[LARGE] * 60, b"damaged", "?")]})


@pytest.mark.parametrize("kind", ["input_audio", "video_url"])
def test_audio_and_video_are_refused_by_name(server, kind):
    message = {"role": "user", "content": [{"type": kind, kind: {"url": "data:,"}}]}
    assert f"a part of the type {kind}" in server.refusal(CHAT, {"messages": [message]})
    assert reply_to(server, message, {"role": "assistant", "content": "No"}, user("Go on"))


@pytest.fixture
def site(tmp_path):
    """Serves a folder with a.png on loopback. Gives its address, and the paths that were asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            asked.append(self.path)

        def do_GET(self):
            if self.path != "/moved":
                return super().do_GET()
            self.send_response(302)
            self.send_header("Location", (tmp_path / "a.png").as_uri())
            self.end_headers()

    LARGE.save(tmp_path / "a.png")
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", asked
        running.shutdown()


def refusal_of(server, url):
    return server.refusal(CHAT, {"messages": [named(str(url))]})


def test_no_url_or_path_is_read_by_default(server, site, tmp_path):
    url, asked = site
    assert "fetching those is not turned on" in refusal_of(server, f"{url}/a.png") and not asked
    for path in tmp_path / "a.png", (tmp_path / "a.png").as_uri():
        assert "reading files is not turned on" in refusal_of(server, path)


def test_the_owner_may_allow_urls(model, site, tmp_path):
    url, _ = site
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate((64 << 20) + 1)
    with serving(model, "--allow-image-urls") as server:
        assert reply_to(server, named(f"{url}/a.png")) == reply_to(server, user(LARGE, "?"))
        assert "status 404" in refusal_of(server, f"{url}/b.png")
        assert "limit of 64 MiB" in refusal_of(server, f"{url}/huge.png")
        assert "cannot be fetched" in refusal_of(server, f"{url}/moved")
        assert "reading files is not turned on" in refusal_of(server, tmp_path / "a.png")


def test_the_owner_may_allow_a_folder(model, tmp_path):
    for name in "open", "open too":
        (tmp_path / name).mkdir()
        LARGE.save(tmp_path / name / "a b.png")
    inside, outside = tmp_path / "open" / "a b.png", tmp_path / "open too" / "a b.png"
    (tmp_path / "open" / "link.png").symlink_to(outside)
    with serving(model, "--allow-image-folder", inside.parent) as server:
        replies = {reply_to(server, named(str(path))) for path in [inside, inside.as_uri(), inside.name]}
        assert replies == {reply_to(server, user(LARGE, "?"))}
        others = [outside, outside.as_uri(), "../open too/a b.png", "link.png", "none.png", "."]
        [refusal] = {refusal_of(server, path) for path in others}
        assert "no file in the folder" in refusal


def test_a_slow_image_stalls_no_other_request(model):
    """Images are read and decoded on their request's own thread."""
    with (
        serving(model, "--allow-image-urls") as server,
        http.server.HTTPServer(("127.0.0.1", 0), None) as silent,
    ):
        waiting = server.send(CHAT, {"messages": [named(f"http://127.0.0.1:{silent.server_port}/a.png")]})
        with silent.socket.accept()[0]:
            assert reply_to(server, user(LARGE, "?"))
        assert waiting.getresponse().status == 400


@needs_shared
@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("qwen3_5", "qwen3.8"),
        ("muse_spark", "muse-spark-open"),
        ("muse_glimmer", "muse-glimmer"),
        ("pixtral", "mistral-medium-3.5"),
        ("gemma4", "gemma-4"),
    ],
)
def test_the_published_templates_get_their_images(name, template, vision_model):
    path, model = SHARED / "templates" / f"{template}.jinja", vision_model(name, max_position_embeddings=8192)
    large, small = vision.pictures(name)
    parts = [{"type": "text", "text": "Look"}, {"type": "image", "image": large}]
    tokens = vision.processor(name, model).apply_chat_template(
        [[{"role": "user", "content": parts}]],
        chat_template=path.read_text(),
        add_generation_prompt=True,
        tokenize=True,
        processor_kwargs={"padding": False},
    )
    tools = [
        {"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": SCHEMA}}
    ]
    with serving(model, "--chat-template", path) as server:
        assert reply_to(server, user("Look", large))[1] == len(tokens[0])
        result = {"role": "tool", "tool_call_id": CALL["id"], "content": user("Here", small)["content"]}
        reply_to(server, user("Look", large), CALLED[1], result, tools=tools)
        assert server.metric("encoded_images_total") == 2
