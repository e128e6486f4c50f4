"""A running `yoke server`, and a model that says what a test has written for it."""

import contextlib
import http.client
import json
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import tiny
from hosts import eventually
from running import Running
from support import SANITIZED, YOKE

SPLITS = {"one": [], "pipeline": ["--ranks", 2], "tensor": ["--ranks", 2, "--split", "tensor"]}
CHAT = "/v1/chat/completions"


def user(text):
    return [{"role": "user", "content": text}]


class Server(Running):
    def __init__(self, model, flags, folder, disk_cache=False, **options):
        """Tests share YOKE_CACHE, and most count cached tokens. One with `disk_cache` brings its own."""
        flags = flags if disk_cache else ["--no-disk-cache", *flags]
        command = [YOKE, "server", "--model", model, "--port", 0, *flags]
        super().__init__(command, folder, stdin=subprocess.DEVNULL, **options)

    def await_address(self):
        found = eventually(
            lambda: re.search(r"at (http:.*:(\d+))\n", self.stderr) or self.process.poll(), 120
        )
        assert self.process.returncode is None, self.stderr
        self.url, self.port = found[1], int(found[2])

    def send(self, path, body=None, headers=None, method=None):
        """Gives the connection, with the request sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600 if SANITIZED else 120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def fetch(self, path, body=None, headers=None, method=None):
        with contextlib.closing(self.send(path, body, headers, method)) as connection:
            response = connection.getresponse()
            response.text = response.read().decode()
            return response

    def json(self, path, body=None, status=200, **options):
        response = self.fetch(path, body, **options)
        assert response.status == status, response.text
        return json.loads(response.text)

    def refusal(self, path, body=None, status=400, **options):
        return self.json(path, body, status, **options)["error"]["message"]

    def events(self, path, body):
        response = self.fetch(path, body | {"stream": True})
        assert response.status == 200, response.text
        return [json.loads(data) for data in re.findall(r"^data: (\{.*)\n\n", response.text, re.MULTILINE)]

    def await_status(self, **wanted):
        return eventually(lambda: (now := self.json("/status")).items() >= wanted.items() and now)

    def metric(self, name):
        return float(
            re.search(rf"^yoke_{re.escape(name)} (.*)", self.fetch("/metrics").text, re.MULTILINE)[1]
        )

    def openai(self, key="none", strict=True):
        import openai

        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, _strict_response_validation=strict
        )

    def anthropic(self, key="none"):
        import anthropic

        return anthropic.Anthropic(
            base_url=self.url, api_key=key, max_retries=0, _strict_response_validation=True
        )


@contextlib.contextmanager
def serving(model, *flags, **options):
    """Unless the test has ended it, the server must end cleanly on SIGTERM."""
    with tempfile.TemporaryDirectory() as folder:
        server = Server(model, flags, Path(folder), **options)
        try:
            server.await_address()
            yield server
            if server.process.poll() is None:
                server.process.send_signal(signal.SIGTERM)
                server.finish(0)
        finally:
            server.process.kill()
            server.process.wait()


def ask(server, prompt, **fields):
    """A greedy completion's logprobs, and how many tokens were cached."""
    request = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "logprobs": 1}
    reply = server.json("/v1/completions", request | fields)
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["logprobs"]["token_logprobs"], cached


# The last words of a conversation, and the tokens that follow them. No token may come twice.
SCRIPTS = {
    "weather?": [
        *(
            "<think>",
            "\nLook it",
            " up.\n</th",
            "ink>\n\n",
            "One moment.",
            "\n<tool",
            '_call>\n{"name": "wea',
        ),
        *('ther", "arguments": {"city": "</tool_call> Z\xfcrich", ', '"days": 230.0}}', "\n</tool_call>"),
    ],
    "</tool_response>": ["It is", " sunny ", b"\xf0\x9f", b"\x8c\x9e", " today."],
    "markup": ["<img src=x", ' onerror="document.title=1">', " **bold** and\n```\n<b>", "code</b>\n```\n"],
    "count": ["one, t", "wo, th", "ree, four"],
}
# The tool that those scripts call, and what they then say.
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 24},
        "days": {"type": "integer", "minimum": 0, "maximum": 999},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "The forecast", "parameters": PARAMETERS}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"city": "</tool_call> Zürich", "days": 230}
SUNNY = "It is sunny 🌞 today."


def scripted_model(folder, scripts=SCRIPTS, **config):
    """Its layers add nothing, and its head gives each token of a script the next. Any other ends a reply."""
    import numpy as np
    from safetensors.numpy import load_file, save_file
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    letters = bytes_to_unicode()
    size = 260 + sum(1 + len(script) for script in scripts.values())
    tiny.text_model(
        folder, "llama", vocab_size=size, **{"num_hidden_layers": 2, "max_position_embeddings": 4096} | config
    )
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added, vocabulary = tokenizer["added_tokens"], tokenizer["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in added}
    end = vocabulary["<end>"]
    follows = {}
    for cue, script in scripts.items():
        added.append(added[0] | {"id": len(vocabulary), "content": f"{cue}<end><assistant>"})
        pieces = [piece.encode() if isinstance(piece, str) else piece for piece in script]
        for spelling in [
            added[-1]["content"],
            *("".join(letters[byte] for byte in piece) for piece in pieces),
        ]:
            follows[len(vocabulary)] = len(vocabulary) + 1
            vocabulary[spelling] = len(vocabulary)
        follows[len(vocabulary) - 1] = end
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    weights = {
        name: np.full_like(array, "norm" in name)
        for name, array in load_file(folder / "model.safetensors").items()
    }
    for token in range(size):
        feature = max(token - 259, 0)
        weights["model.embed_tokens.weight"][token, feature] = 1
        weights["lm_head.weight"][follows.get(token, end), feature] = 4
    save_file(weights, folder / "model.safetensors")
    tiny.edit_config(folder, eos_token_id=end)
    return folder
