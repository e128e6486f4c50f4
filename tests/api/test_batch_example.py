import json

import pytest
from support import BUILD, YOKE, run, yoke_json

QUESTIONS = ["Hello", "Why is the sky blue?", "Count to three"]


@pytest.mark.parametrize(
    "launcher", [[], [YOKE, "launch", "-p", 0, "-n", 2, "--"]], ids=["alone", "two_ranks"]
)
def test_the_batch_answers_as_generate_does(tiny_model, launcher):
    model = tiny_model("llama", text=True)
    bodies = [
        json.dumps({"messages": [{"role": "user", "content": text}], "max_tokens": 12}) for text in QUESTIONS
    ]
    done = run(*launcher, BUILD / "examples/batch", model, *bodies)
    assert done.stdout.count("[length after 12 tokens]") == len(QUESTIONS)
    for text in QUESTIONS if not launcher else []:
        assert (
            yoke_json("generate", "--model", model, "--prompt", text, "-m", 12)["text"].strip() in done.stdout
        )
