"""Runs clang-tidy, in parallel, on every file that a build compiles."""

import argparse
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path


def is_clean(build: Path, source: Path) -> bool:
    gcc_flags = "--extra-arg=-Wno-ignored-optimization-argument"
    done = subprocess.run(
        ["clang-tidy", "--quiet", gcc_flags, "-p", build, source], capture_output=True, text=True
    )
    if done.returncode != 0:
        print(done.stdout or done.stderr, end="", flush=True)
    return done.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--only", default="", help="a pattern that the files' paths must contain")
    options = parser.parse_args()
    commands = json.loads((options.build / "compile_commands.json").read_text())
    sources = sorted(
        {Path(command["file"]) for command in commands if re.search(options.only, command["file"])}
    )
    with ThreadPoolExecutor(options.jobs) as pool:
        clean = sum(pool.map(partial(is_clean, options.build), sources))
    print(f"clang-tidy: {clean} of {len(sources)} files are clean")
    return clean != len(sources)


if __name__ == "__main__":
    sys.exit(main())
