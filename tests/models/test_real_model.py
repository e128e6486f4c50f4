"""A trained model against transformers."""

import numpy as np
import pytest
from support import UNEVEN_TENSOR_SPLIT, distance, logits, yoke_json

QUESTION = "Explain in detail how a rainbow forms, and why its colours come in that order."


@pytest.fixture(scope="module")
def reference(real_model):
    """The prompt's tokens, 64 greedy ones after them, and the logits of all."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(real_model).apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    )
    with torch.no_grad():
        whole = model.generate(**prompt, max_new_tokens=64, do_sample=False)
        size = prompt["input_ids"].shape[1]
        return whole[0, :size].tolist(), whole[0, size:].tolist(), model(whole).logits[0].numpy()


def test_precise_logits(real_model, reference):
    prompt, reply, expected = reference
    assert distance(logits(real_model, prompt + reply, "--precise"), expected) < 1e-3


@pytest.mark.parametrize("split", [[], ["--ranks", 3], UNEVEN_TENSOR_SPLIT])
def test_64_greedy_tokens(real_model, reference, split):
    prompt, reply, _ = reference
    result = yoke_json("generate", "--model", real_model, "--precise", "-p", QUESTION, "-m", 64, *split)
    assert len(reply) == 64
    assert (result["prompt_tokens"], result["tokens"]) == (len(prompt), reply)


def test_nvfp4_gives_the_same_bits_on_a_pipeline(real_model, reference):
    alone = logits(real_model, reference[0], "--quantize", "nvfp4", "--threads", 1)
    assert np.array_equal(
        logits(real_model, reference[0], "--quantize", "nvfp4", "--ranks", 4, "--pipeline", "--threads", 2),
        alone,
    )


def test_nvfp4_still_knows_things(real_model):
    question = ["-p", "What is the capital of France?"]
    assert "Paris" in yoke_json("generate", "--model", real_model, "--quantize", "nvfp4", *question)["text"]
