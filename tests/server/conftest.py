import json
import shutil

import pytest
from serving import scripted_model


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    return scripted_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def endless(tiny_model):
    """A model that never stops, with a context that no test has the time to fill."""
    return tiny_model("llama", text=True, max_position_embeddings=1 << 20)


@pytest.fixture(scope="session")
def embedder(endless, tmp_path_factory):
    """A decoder with mean pooling, in the files that sentence-transformers 2 wrote."""
    folder = shutil.copytree(endless, tmp_path_factory.mktemp("embedder") / "model")
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    files = {
        "modules.json": [
            {"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules
        ],
        "1_Pooling/config.json": {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True},
        "sentence_bert_config.json": {"max_seq_length": 256, "do_lower_case": False},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
