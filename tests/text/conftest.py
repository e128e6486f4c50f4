import json
import re

import pytest
from support import run, tool
from text.syntaxes import FAMILIES, TOOLS, Family, pieces_of


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Runs tool_reply, with a tokenizer of bytes, pieces of markup, and markers as added tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [
        '",',
        "\n<",
        '"}',
        '"]',
        "}}",
        "}]",
        ", ",
        '{"',
        "null",
        "\n</parameter>\n",
        "</atem:parameter>\n",
    ]
    pieces += [
        "</｜DSML｜parameter>\n",
        "</｜DSML｜ parameter>\n",
        "<｜DSML｜tool_calls>",
        "<｜DSML｜ calls>",
        "<minimax:tool_call>",
        "<atem:function_calls>",
        "<｜DSML｜function_calls>",
        '{"name": "now"',
    ]
    words = sorted(spell.alphabet()) + [spell.pre_tokenize_str(piece)[0][0] for piece in pieces]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = spell, decoders.ByteLevel()
    markers = r"<\|\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]+\]|</?(?:mm:)?think>|</?tool_call>"
    markers += r'|<\|"\|>|<\|\w+>|<\w+\|>|\]<\]minimax\[>\[|</?arg_\w+>'
    tokenizer.add_special_tokens(
        sorted(set(re.findall(markers, "".join(f.template for f in FAMILIES.values()) + "<|constrain|>")))
    )
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "<|stop|>"}')
    return lambda *jobs: json.loads(run(tool("text/tool_reply"), folder, stdin=json.dumps(jobs)).stdout)


@pytest.fixture(scope="module")
def read(jobs):
    """The one reading that a reply has, however it is cut."""

    def read(family, reply, **form):
        data = reply if isinstance(reply, bytes) else reply.encode()
        template = family.template if isinstance(family, Family) else family
        [result] = jobs({"template": template, "tools": TOOLS, "reply": data.decode("latin-1"), **form})
        assert "error" not in result, result["error"]
        [reading] = result["readings"]
        return reading

    return read


@pytest.fixture(scope="module")
def parse(read):
    return lambda family, reply, **form: pieces_of(read(family, reply, **form))


@pytest.fixture(scope="module")
def render(jobs):
    def render(template, messages, **request):
        [result] = jobs({"template": template, "request": {"messages": messages, **request}})
        assert "error" not in result, result["error"]
        return result["prompt"]

    return render
