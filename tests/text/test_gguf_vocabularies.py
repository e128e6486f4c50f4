"""Tokenizers from GGUF metadata, against llama.cpp's own test cases."""

import json

import pytest
from gguf_files import LLAMA_CPP, needs_llama_cpp_files
from support import run, tool, yoke_json

pytestmark = [pytest.mark.full, needs_llama_cpp_files]

BREAK = "\n__ggml_vocab_test__\n"


@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "gemma-4", "gpt-2"])
def test_llama_cpps_cases(name, tmp_path):
    path = LLAMA_CPP / "models" / f"ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(BREAK).split(BREAK)
    lines = path.with_suffix(".gguf.out").read_text().split("\n")[:-1]
    expected = [list(map(int, line.split())) for line in lines]
    last = yoke_json("tokenize", "--model", path, "--prompt", texts[-1], env={"YOKE_CACHE": str(tmp_path)})[
        "tokens"
    ]
    assert last[len(last) - len(expected[-1]) :] == expected[-1]

    # The rest go through what that command left in the cache, so that it is loaded once.
    [folder] = (tmp_path / "gguf-1").iterdir()
    requests = [{"encode": text} for text in texts] + [{"decode": ids} for ids in expected]
    results = json.loads(run(tool("text/tool_tokenizer"), folder, stdin=json.dumps(requests)).stdout)
    assert dict(zip(texts, results, strict=False)) == dict(zip(texts, expected, strict=True))
    assert ["".join(pieces) for pieces in results[len(texts) :]] == texts
