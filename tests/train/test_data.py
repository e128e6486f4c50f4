"""The forms that rows of training data may have."""

import json

from support import yoke, yoke_json
from train.tuning import write_data


def loss(model, folder, row, *flags):
    data = write_data(folder, test=[row])
    return yoke_json("lora", model, "--data", data, "--test", "--adapter-path", "", *flags)["test_loss"]


def chat(*turns):
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


def test_a_config_names_the_columns(model, tmp_path):
    config = tmp_path / "lora.yaml"
    config.write_text("prompt_feature: q\ncompletion_feature: a\nchat_feature: talk\ntext_feature: body\n")
    usual = chat(("user", "2+2"), ("assistant", "4"))
    expected = loss(model, tmp_path, usual)
    assert loss(model, tmp_path, {"q": "2+2", "a": 4, "text": "no"}, "-c", config) == expected
    assert loss(model, tmp_path, {"talk": usual["messages"]}, "-c", config) == expected
    assert loss(model, tmp_path, {"body": "abc"}, "-c", config) == loss(model, tmp_path, "abc")
    config.write_text("hf_dataset:\n  path: some/data\n")
    assert "save the data set as train.jsonl" in yoke("lora", model, "-c", config, status=2).stderr


def test_messages_are_rendered_as_the_server_does(model, tmp_path):
    parts = chat(("developer", "Be"), ("user", [{"type": "text", "text": "Go"}]), ("assistant", None))
    call = {"name": "f", "arguments": {"a": 1}}
    parts["messages"][-1]["tool_calls"] = [{"type": "function", "function": call | {"arguments": '{"a": 1}'}}]
    written = chat(
        ("system", "Be"), ("user", "Go"), ("assistant", f"<tool_call>\n{json.dumps(call)}\n</tool_call>")
    )
    assert loss(model, tmp_path, parts, "--mask-prompt") == loss(model, tmp_path, written, "--mask-prompt")
