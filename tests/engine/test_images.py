"""Images in `generate` and `chat`, and through all that moves or repeats a sequence's KV cache."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import vision
from hosts import eventually
from safetensors import safe_open
from serving import CHAT, serving
from support import UNEVEN_TENSOR_SPLIT, yoke, yoke_json
from vision import picture, pictures, user

# With M-RoPE and recurrent states; with tokens between an image's rows; with bidirectional spans.
every_kind = pytest.mark.parametrize("name", ["qwen3_5", "pixtral", "gemma4_bidirectional"])
SAMPLED = ["--temp", 1, "--seed", 2, "-m", 60]
TEXT = "What is in these two pictures, and how do they differ from each other? " * 2


@pytest.fixture
def name():
    return "qwen3_5"


@pytest.fixture
def model(vision_model, name):
    return vision_model(name, max_position_embeddings=4096)


@pytest.fixture
def images(name, tmp_path):
    return vision.saved(pictures(name), tmp_path)


def generate(model, *flags, prompt=TEXT):
    return yoke_json("generate", "--model", model, "--prompt", prompt, *SAMPLED, *flags)


def ask(server, *messages, length=20):
    request = {"messages": messages, "max_tokens": length, "temperature": 1, "seed": 1, "logprobs": True}
    reply = server.json(CHAT, request)
    return reply["choices"][0]["logprobs"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@every_kind
def test_any_chunks_and_speculation(model, images):
    flags = ["--image", *images, "--presence-penalty", -3]
    expected = generate(model, *flags, "--speculate", "off")
    reply = generate(model, *flags, "--always-guess", "--ranks", 3, "--prefill-step-size", 13)
    assert reply["tokens"] == expected["tokens"] and reply["speculation"]["accepted_tokens"]


@pytest.mark.parametrize("split", [[], ["--ranks", 3]])
def test_an_mtp_layer_drafts_after_images(vision_model, images, split):
    model = vision_model("qwen3_5", predicts=True)
    expected = generate(model, "--image", *images, "--speculate", "off", "--temp", 0)
    reply = generate(model, "--image", *images, "--speculate", "mtp", "--always-guess", "--temp", 0, *split)
    assert reply["tokens"] == expected["tokens"] and reply["speculation"]["accepted_tokens"]


def test_a_draft_model_needs_no_tower(vision_model, model, images):
    draft = vision_model("qwen3_5", predicts=True)
    reply = generate(model, "--image", *images, "--draft-model", draft, "--always-guess")
    assert reply["tokens"] == generate(model, "--image", *images)["tokens"]
    assert reply["speculation"]["guessed_tokens"]


@every_kind
def test_a_saved_prompt_holds_its_images(model, images, tmp_path):
    path = tmp_path / "saved"
    yoke("cache_prompt", "--model", model, "--image", *images, "--prompt", TEXT, "--prompt-cache-file", path)
    expected = generate(model, "--image", *images, prompt=TEXT + "Why?")
    for image in images:
        image.unlink()
    reply = generate(model, "--prompt-cache-file", path, "--ranks", 2, prompt="Why?")
    assert reply["tokens"] == expected["tokens"] and reply["cached_tokens"] > reply["prompt_tokens"] - 30
    with safe_open(path, "numpy") as file:
        assert file.metadata()["version"] == "2"


def test_an_image_may_follow_a_saved_prompt(model, images, tmp_path):
    path = tmp_path / "saved"
    yoke("cache_prompt", "--model", model, "--prompt", TEXT, "--prompt-cache-file", path)
    reply = generate(model, "--prompt-cache-file", path, "--image", images[0], "--temp", 0, prompt="Why?")
    with serving(model) as server:
        request = {
            "messages": [user(TEXT, pictures("qwen3_5")[0], "Why?")],
            "max_tokens": 60,
            "temperature": 0,
        }
        assert server.json(CHAT, request)["choices"][0]["message"]["content"] == reply["text"]
    with safe_open(path, "numpy") as file:
        assert file.metadata()["version"] == "1" and reply["cached_tokens"] > 100


@every_kind
def test_the_prefix_cache_goes_by_an_images_content(model, name):
    large, small = pictures(name)
    other = large.copy()
    other.putpixel((large.width - 1, large.height - 1), (255, 0, 255))
    first = [user("x" * 100, large, TEXT)]
    later = [*first, {"role": "assistant", "content": "Noise."}, user(small, "And this?")]
    with serving(model) as server:
        alone = ask(server, *later)[0], ask(server, user("y", large, TEXT))[0]
    with serving(model) as server:
        reply, cached = ask(server, *first)
        assert cached == 0 and server.metric("encoded_images_total") == 1
        changed, cached = ask(server, user("x" * 100, other, TEXT))
        assert changed != reply and cached <= 64 and server.metric("encoded_images_total") == 2
        again, cached = ask(server, user("x" * 100, vision.encoded(large, "WEBP", lossless=True), TEXT))
        assert again == reply and cached >= 256
        # The encoder cache has the image for another place in a prompt.
        assert (
            ask(server, user("y", large, TEXT))[0] == alone[1] and server.metric("encoded_images_total") == 2
        )
        for seed in range(3):
            ask(server, user(picture(*large.size, 10 + seed), "This pushes it out."))
        reply, cached = ask(server, *later)
        assert reply == alone[0] and cached >= 256 and server.metric("encoded_images_total") == 6


@every_kind
@pytest.mark.races
def test_a_batch_and_a_lost_rank(model, name):
    large, small = pictures(name)
    conversations = [user(large, TEXT, small, "?"), user(TEXT), user(small, "?"), user(small, large, "?")]
    conversations += [user(picture(*large.size, 5 + seed), "?") for seed in range(3)]
    with serving(model, "--speculate", "off") as server:
        expected = [ask(server, message, length=100)[0] for message in conversations]
    with serving(model, "--ranks", 2, "--pipeline") as server, ThreadPoolExecutor(8) as pool:
        rank = server.json("/status")["ranks"][1]["pid"]
        replies = [pool.submit(ask, server, message, length=100) for message in conversations]
        eventually(lambda: server.metric("generated_tokens_total") > 5)
        os.kill(rank, signal.SIGKILL)
        assert [reply.result()[0] for reply in replies] == expected
        assert ask(server, conversations[0], length=100)[0] == expected[0]


def test_chat_takes_images_at_any_turn(model, images, tmp_path):
    dropped = images[1].rename(tmp_path / "a photo.png")
    chat = ["chat", "--model", model, "-m", 8, "--image", images[0]]
    said = [
        yoke(*chat, stdin=f"One\n/image {typed}\nTwo\n").stdout
        for typed in [dropped, f"'{dropped}' ", str(dropped).replace(" ", "\\ "), images[0]]
    ]
    assert said[0] == said[1] == said[2] != said[3]
    assert said[0].startswith(
        generate(model, "--image", images[0], "--temp", 0, "-m", 8, prompt="One")["text"]
    )


def test_fewer_tokens_for_an_image(model, images):
    counts = [
        generate(model, *flags)["prompt_tokens"]
        for flags in [[], ["--image", images[0]], ["--image", images[0], "--max-image-tokens", 20]]
    ]
    assert [count - counts[0] - 2 for count in counts[1:]] == [11 * 7, 5 * 3]


def test_refusals_name_the_cause(model, images, tiny_model, tmp_path):
    def refusal(*flags, folder=model):
        return yoke("generate", "--model", folder, "--image", *flags, status=1).stderr

    (tmp_path / "cut.png").write_bytes(images[0].read_bytes()[:500])
    assert "cut.png: it is a damaged or unsupported PNG file" in refusal(images[0], tmp_path / "cut.png")
    assert "No such file" in refusal(tmp_path / "none.png")
    assert "--text-only" in refusal(images[0], "--text-only")
    assert "no vision tower" in refusal(images[0], folder=tiny_model("llama", text=True))
    bare = shutil.copytree(model, tmp_path / "bare")
    (bare / "chat_template.jinja").write_text("{{ messages[0].content[-1].text }}")
    assert "the chat template must write it once for each" in refusal(images[0], folder=bare)
    (bare / "preprocessor_config.json").unlink()
    assert "has no preprocessor_config.json" in refusal(images[0], folder=bare)
    assert (
        generate(bare, "--ignore-chat-template")["tokens"]
        == generate(model, "--ignore-chat-template")["tokens"]
    )


def test_text_is_the_same_without_the_tower(model):
    whole, light = (generate(model, *UNEVEN_TENSOR_SPLIT, *flags) for flags in [[], ["--text-only"]])
    saved = [
        a["weights_bytes"] - b["weights_bytes"] for a, b in zip(whole["ranks"], light["ranks"], strict=True)
    ]
    assert whole["tokens"] == light["tokens"] and saved[0] > 0 and saved[1:] == [0, 0]


def test_a_plan_counts_the_tower_and_leaves_out_one_that_does_not_fit(model, tmp_path):
    def plan(*flags, machines="dgx-spark"):
        return yoke_json("plan", "--model", tmp_path / "config.json", "--machines", machines, *flags)

    config = json.loads((model / "config.json").read_text())
    config["vision_config"] = {"out_hidden_size": 78}  # the published sizes
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    whole, light = plan(), plan("--text-only")
    tower = whole["vision_tower"]
    assert tower["weights_bytes"] == pytest.approx(2 * 436e6, rel=0.02) and light["vision_tower"] is None
    for key in "weights_bytes", "reserved_bytes":
        assert whole["ranks"][0][key] - light["ranks"][0][key] == tower[key] > 0
    needed = sum(whole["ranks"][0][key] for key in ["memory_bytes", "reserved_bytes"])
    small = {"machines": [{"preset": "dgx-spark", "memory_gb": 0.9 * needed / 1e9}]}
    (tmp_path / "small.json").write_text(json.dumps(small))
    tight = plan(machines=tmp_path / "small.json")
    assert tight["fits"] and tight["vision_tower"] is None
