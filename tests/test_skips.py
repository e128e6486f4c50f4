"""In CI, a test that cannot run fails."""

import shutil
import sys

import pytest
from support import ROOT, run


@pytest.mark.parametrize(
    ("ci", "reason", "status"),
    [("1", "needs sshd", 1), ("1", "needs hardware: a GPU", 0), ("", "needs sshd", 0)],
)
def test_only_missing_hardware_is_an_excuse(tmp_path, ci, reason, status):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_one.py").write_text(f"import pytest\ndef test_one(): pytest.skip({reason!r})")
    environment = {"YOKE_CI": ci, "PYTHONPATH": str(ROOT / "tests")}
    assert (
        reason
        in run(sys.executable, "-m", "pytest", "-rs", cwd=tmp_path, env=environment, status=status).stdout
    )
