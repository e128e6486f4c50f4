"""The `yoke` command of a wheel. It stands apart from the package, so that it need not import NumPy."""

import os
import sys
from pathlib import Path


def main() -> None:
    program = Path(__file__).parent / "yoke" / "bin" / "yoke"
    os.execv(program, [str(program), *sys.argv[1:]])
