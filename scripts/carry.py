"""Makes a folder that runs the checks of a machine on another Linux machine, which needs no packages.

It holds the program, the conformance suite, a Python, and every library of theirs but the C library.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ["yoke", "tests/device/test_kernels", "tests/device/test_ggml", "tests/device/test_gpu_*"]
PROGRAMS += ["tests/device/tool_collective_latency"]
# A GPU's driver needs the machine's own.
SYSTEM_LIBRARY = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|util|cuda))\.so")
UNUSED_PYTHON = ["site-packages", "dist-packages", "lib-dynload", "config-*", "__pycache__"]
UNUSED_PYTHON += ["test", "tests", "idlelib", "ensurepip", "lib2to3", "pydoc_data", "tkinter", "distutils"]
LIST_EXTENSIONS = """
import check_machine, encodings.idna, sys
print(*(m.__file__ for m in sys.modules.values() if getattr(m, "__file__", "").endswith(".so")), sep="\\n")
"""
LAUNCHER = """#!/bin/sh
here=$(cd "$(dirname "$0")" && pwd)
export LD_LIBRARY_PATH="$here/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}" YOKE_BUILD="$here/bin"
export PYTHONHOME="$here" PYTHONPLATLIBDIR=lib
exec "$here/bin/python" -BSu "$here/bench/check_machine.py" "$@"
"""
# The peers need the machine's own Python and libraries, so only our programs get the carried ones.
TARGETS_LAUNCHER = """#!/bin/sh
export YOKE_CARRIED="$(cd "$(dirname "$0")" && pwd)"
YOKE_BUILD="$YOKE_CARRIED/wrapped" exec python3 -Bu "$YOKE_CARRIED/bench/gpu_targets.py" "$@"
"""
WRAPPER = """#!/bin/sh
export LD_LIBRARY_PATH="$YOKE_CARRIED/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
exec "$YOKE_CARRIED/bin/%s" "$@"
"""


def output_of(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True, cwd=ROOT / "bench")


def copy_binary(source: Path, target: Path, folder: Path) -> None:
    """With the libraries that it needs."""
    copies = {target: source}
    for name, path in re.findall(r"(\S+) => (/.*) \(0x", output_of("ldd", source)):
        if not SYSTEM_LIBRARY.match(name):
            copies[folder / "lib" / name] = Path(path)
    for copy, original in copies.items():
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            output_of("strip", "--strip-debug", "-o", copy, original)


def copy_python(folder: Path) -> None:
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    copy = folder / "lib" / library.name
    shutil.copytree(
        library, copy, ignore=shutil.ignore_patterns(*UNUSED_PYTHON), ignore_dangling_symlinks=True
    )
    (copy / "lib-dynload").mkdir()
    copy_binary(python, folder / "bin/python", folder)
    for extension in map(Path, output_of(python, "-BS", "-c", LIST_EXTENSIONS).splitlines()):
        copy_binary(extension, copy / "lib-dynload" / extension.name, folder)


def write_script(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def fill(folder: Path, build: Path, libraries: list[Path]) -> None:
    copy_python(folder)
    for program in (path for pattern in PROGRAMS for path in build.glob(pattern)):
        copy_binary(program, folder / "bin" / program.relative_to(build), folder)
        write_script(folder / "wrapped" / program.relative_to(build), WRAPPER % program.relative_to(build))
    for library in libraries:
        copy_binary(library.resolve(), folder / "lib" / library.name, folder)
    for name in ("bench", "docs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    write_script(folder / "check-machine", LAUNCHER)
    write_script(folder / "gpu-targets", TARGETS_LAUNCHER)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the build folder")
    parser.add_argument("folder", type=Path, help="to make; one that this script made is replaced")
    parser.add_argument("libraries", type=Path, nargs="*", help="more to carry, such as NVRTC's or ggml's")
    options = parser.parse_args()
    folder = options.folder.resolve()
    if folder.exists() and not (folder / "check-machine").is_file():
        sys.exit(f"{folder} exists, and is not a folder that this script made")
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        fill(Path(scratch) / "new", options.build.resolve(), options.libraries)
        if folder.exists():
            os.rename(folder, Path(scratch) / "old")
        os.rename(Path(scratch) / "new", folder)
    print(f"Copy {folder} to the other machine, and run ./check-machine in it.")


if __name__ == "__main__":
    main()
