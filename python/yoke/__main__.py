"""The `yoke` command of a wheel, which becomes the program that the wheel holds."""

import os
import sys
from pathlib import Path


def main() -> None:
    program = Path(__file__).parent / "bin" / "yoke"
    os.execv(program, [str(program), *sys.argv[1:]])


if __name__ == "__main__":
    main()
