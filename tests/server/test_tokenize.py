"""/tokenize and /detokenize, against the tokenizers library."""

import json
import random
import shutil

import pytest
from serving import CHAT, serving, user
from tokenizers import Tokenizer, processors


@pytest.fixture(scope="module")
def tokenizer(endless):
    tokenizer = Tokenizer.from_file(str(endless / "tokenizer.json"))
    first = ("<end>", tokenizer.token_to_id("<end>"))
    tokenizer.post_processor = processors.TemplateProcessing(single="<end> $A", special_tokens=[first])
    return tokenizer


@pytest.fixture(scope="module")
def server(endless, tokenizer, tmp_path_factory):
    model = shutil.copytree(endless, tmp_path_factory.mktemp("bos") / "model")
    tokenizer.save(str(model / "tokenizer.json"))
    with serving(model) as running:
        yield running


def test_texts_have_the_librarys_ids_and_come_back(server, tokenizer):
    chance = random.Random(0)
    for size in range(30):
        text = "".join(chance.choices(["a", " ", "\n", "\0", "é", "🌞", '"', "<end>"], k=size))
        plain, framed = (tokenizer.encode(text, add_special_tokens=adds).ids for adds in (False, True))
        assert server.json("/tokenize", {"content": text})["tokens"] == plain != framed
        assert server.json("/tokenize", {"content": text, "add_special": True})["tokens"] == framed
        assert server.json("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"] == plain
        assert server.json("/tokenize", {"prompt": text})["tokens"] == framed
        assert server.json("/detokenize", {"tokens": plain}) == {"content": text, "prompt": text}


def test_any_ids_have_the_librarys_text(server, tokenizer):
    chance = random.Random(1)
    for size in range(30):
        ids = chance.choices(range(tokenizer.get_vocab_size()), k=size)
        expected = tokenizer.decode(ids, skip_special_tokens=False)
        assert server.json("/detokenize", {"tokens": ids})["content"] == expected


def test_messages_have_the_ids_that_a_chat_is_given(server):
    request = {"messages": user("Hello <end>"), "max_tokens": 8, "temperature": 0}
    counted, chat = server.json("/tokenize", request), server.json(CHAT, request)
    assert counted["count"] == len(counted["tokens"]) == chat["usage"]["prompt_tokens"]
    assert counted["max_model_len"] == server.json("/status")["context"]
    completion = server.json("/v1/completions", request | {"prompt": counted["tokens"]})
    assert completion["choices"][0]["text"].strip() == chat["choices"][0]["message"]["content"].strip()


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"content": 1}, "content must be"),
        ("/tokenize", {"content": "a", "with_pieces": True}, "with_pieces is not supported"),
        ("/tokenize", {"content": "a", "parse_special": False}, "parse_special"),
        ("/detokenize", {}, "tokens"),
        *(
            ("/detokenize", {"tokens": [1, bad]}, "item 1 is not a token id")
            for bad in (-1, 10**6, 2**32, "a", 1.5)
        ),
    ],
    ids=json.dumps,
)
def test_refusals_name_their_cause(server, path, body, cause):
    assert cause in server.refusal(path, body)
