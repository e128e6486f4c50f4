import pytest
from train.tuning import TEXTS, texts_of, write_data


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data", train=TEXTS, valid=texts_of(1, [20, 70]), test=texts_of(2, [33]))


@pytest.fixture
def model(tiny_model):
    return tiny_model("llama", text=True, ends=True)
