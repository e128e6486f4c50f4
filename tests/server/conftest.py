import pytest
from serving import scripted_model


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    return scripted_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def endless(tiny_model):
    """A model that never stops, with a context that no test has the time to fill."""
    return tiny_model("llama", text=True, max_position_embeddings=1 << 20)
