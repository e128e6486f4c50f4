import functools
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import tiny
import vision
from comm.rdma_shim import take_violations
from support import (
    BUILD,
    GGML_DEVICE,
    NATIVE_DEVICE,
    NEEDS_HARDWARE,
    NEEDS_PLAIN_BUILD,
    NEEDS_SHARED,
    REAL_MODEL,
    require_ggml,
)

# Otherwise huggingface_hub calls the real hub even when a test points it at a mock.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Most tests ask for equal bits, which a GPU does not give.
os.environ["YOKE_DEVICE"] = "cpu"
# No host of a test may be taken for a machine that this one is paired with.
os.environ["YOKE_HOME"] = os.devnull
os.environ["YOKE_LIBRARY"] = str(BUILD / ("libyoke.dylib" if sys.platform == "darwin" else "libyoke.so"))

# These hold only `full` tests, and cannot even be imported without PyTorch.
collect_ignore = [] if find_spec("torch") else ["api/test_arrays.py", "weights/test_described.py"]

REAL_FILES = [
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "model.safetensors",
]


def refuse_skip(report):
    """CI installs all software. It may lack only hardware, and the files that are no part of the project."""
    if report.skipped and os.environ.get("YOKE_CI") and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith((NEEDS_HARDWARE, NEEDS_SHARED, NEEDS_PLAIN_BUILD)):
            report.outcome, report.longrepr = "failed", f"In CI this test must run, but it {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return refuse_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return refuse_skip((yield))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The quick tests download no model."""
    for item in items:
        if {"real_model", "real_vision_model"} & set(item.fixturenames):
            item.add_marker(pytest.mark.full)


@pytest.fixture(autouse=True)
def verbs_rules_are_kept():
    """A job survives its RDMA proxy's abort, so a test would not notice."""
    yield
    assert take_violations() == []


def download(model, files):
    """Gives its folder, as huggingface_hub makes it."""
    from huggingface_hub import hf_hub_download

    # File by file, because some mirrors of the hub cannot list a model.
    try:
        return [Path(hf_hub_download(model, name)) for name in files][-1].parent
    except Exception as error:
        pytest.skip(f"needs {model} from the model hub: {error}")


@pytest.fixture(scope="session")
def real_model():
    """A small trained model."""
    return download(REAL_MODEL, REAL_FILES)


@pytest.fixture(scope="session")
def real_vision_model():
    others = ["chat_template.json", "preprocessor_config.json", "processor_config.json"]
    return download("HuggingFaceTB/SmolVLM-256M-Instruct", REAL_FILES + others)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a case of tiny.py, made once. Tests must not change it."""

    @functools.cache
    def made(name, text=False, **options):
        folder = tmp_path_factory.mktemp(name)
        return tiny.text_model(folder, name, **options) if text else tiny.make(name, folder, **options)

    return made


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """The same for a tower of vision.py."""
    return functools.cache(
        lambda name, **options: vision.make(name, tmp_path_factory.mktemp(name), **options)
    )


@pytest.fixture
def tiny_copy(tiny_model, tmp_path):
    """The same, as a copy for one test to change."""
    return lambda name, **options: shutil.copytree(tiny_model(name, **options), tmp_path / name)


@pytest.fixture(scope="session")
def tame_model(tiny_model):
    """For comparing devices. Muse's query scale is made for wide heads, and magnifies rounding 100 times."""
    return lambda name, **options: tiny_model(
        name, **options, **{"qk_scale_factor": 1.0} if "muse" in name else {}
    )


@pytest.fixture
def native_gpu(monkeypatch):
    """The device that runs our own kernels. Those that it compiles are kept in the build folder."""
    monkeypatch.setenv("YOKE_CACHE", str(BUILD / "cache"))
    return NATIVE_DEVICE


@pytest.fixture(params=["native", "ggml"])
def gpu(request, native_gpu):
    if request.param == "native":
        return native_gpu
    require_ggml()
    return GGML_DEVICE
