"""SmolVLM, with its trained weights, against transformers and through the official clients."""

import base64
import json
import shutil

import pytest
import vision
from PIL import Image, ImageDraw, ImageFont
from serving import serving
from support import yoke_json

QUESTION = "Describe this picture."


@pytest.fixture(scope="module")
def sign():
    image = Image.new("RGB", (640, 300), "white")
    ImageDraw.Draw(image).ellipse((60, 30, 300, 270), "red")
    ImageDraw.Draw(image).text((340, 100), "STOP", "black", ImageFont.load_default(90))
    return image


@pytest.fixture(scope="module")
def model(real_vision_model, tmp_path_factory):
    """Its processor makes 2 tiles of the sign and not 8, which spares a minute."""
    folder = tmp_path_factory.mktemp("smolvlm")
    for path in real_vision_model.iterdir():
        (shutil.copy if path.suffix == ".json" else lambda a, b: b.symlink_to(a))(path, folder / path.name)
    config = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").write_text(json.dumps(config | {"size": {"longest_edge": 1024}}))
    return folder


def test_greedy_tokens_are_those_of_transformers(model, sign, tmp_path):
    import torch
    import transformers

    parts = [{"type": "image", "image": sign}, {"type": "text", "text": QUESTION}]
    # Once another test has imported mlx-vlm, AutoProcessor gives mlx-vlm's processor.
    inputs = transformers.Idefics3Processor.from_pretrained(model).apply_chat_template(
        [{"role": "user", "content": parts}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    reference = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    count = inputs["input_ids"].shape[1]
    expected = reference.generate(**inputs, do_sample=False, max_new_tokens=40)[0, count:].tolist()
    [path] = vision.saved([sign], tmp_path)
    reply = yoke_json(
        "generate",
        "--model",
        model,
        "--image",
        path,
        "-p",
        QUESTION,
        "-m",
        40,
        "--ranks",
        2,
        "--split",
        "tensor",
    )
    assert (reply["prompt_tokens"], reply["tokens"]) == (count, expected[:-1]) and len(expected) > 10
    assert expected[-1] == reference.generation_config.eos_token_id and reply["finish_reason"] == "stop"


def test_the_official_clients_get_a_description(model, sign):
    photo = vision.encoded(sign, "JPEG")
    source = {"type": "base64", "media_type": "image/jpeg", "data": base64.b64encode(photo).decode()}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What does the text say?"}]
    with serving(model, "--ranks", 2) as server:
        chunks = server.openai().chat.completions.create(
            model="any", messages=[vision.user(photo, QUESTION)], max_tokens=40, temperature=0, stream=True
        )
        description = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        reading = server.anthropic().messages.create(
            model="any",
            messages=[{"role": "user", "content": blocks}],
            max_tokens=20,
            extra_body={"temperature": 0},
        )
        assert "red circle" in description.lower() and "stop" in reading.content[0].text.lower()
        assert server.metric("encoded_images_total") == 1
