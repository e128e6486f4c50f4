"""Writes what transformers computes for each tiny model to tests/models/expected_logits.safetensors."""

import sys
import tempfile
from pathlib import Path

from safetensors.numpy import save_file

TESTS = Path(__file__).resolve().parent.parent / "tests"


def main() -> None:
    sys.path.insert(0, str(TESTS))
    import tiny
    import transformers

    expected = {}
    for name in tiny.CASES:
        with tempfile.TemporaryDirectory() as folder:
            expected[name] = tiny.reference_logits(tiny.make(name, folder), dtype="float64")
    metadata = {"made_by": f"transformers {transformers.__version__}"}
    save_file(expected, TESTS / "models" / "expected_logits.safetensors", metadata)


if __name__ == "__main__":
    main()
