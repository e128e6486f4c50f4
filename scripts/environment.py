"""Makes the virtual environment of the tests: environment.py FOLDER REQUIREMENTS."""

import subprocess
import sys
import venv
from importlib.metadata import distributions
from pathlib import Path

OLDEST_PYTHON = (3, 11)


def install(folder: Path, *arguments: str) -> None:
    subprocess.run(
        [folder / "bin/python", "-m", "pip", "install", "-q", "--no-compile", *arguments], check=True
    )


def cuda_libraries(folder: Path) -> list[str]:
    """What this build of torch links against: nothing without torch, or if it is a build for CPUs."""
    sites = [str(site) for site in folder.glob("lib/python*/site-packages")]
    needs = [need for torch in distributions(name="torch", path=sites) for need in torch.requires or []]
    return [need for need in needs if need.startswith(("nvidia-", "cuda-toolkit"))]


def main(folder: Path, requirements: str) -> None:
    if sys.version_info < OLDEST_PYTHON:
        sys.exit("The tests need python3 to be version {}.{} or later.".format(*OLDEST_PYTHON))
    print(f"Installing {requirements} in {folder}.", flush=True)
    venv.create(folder, with_pip=True, symlinks=True)
    # Following torch's own requirements would add a gigabyte of GPU compiler.
    install(folder, "--no-deps", "-r", requirements)
    if libraries := cuda_libraries(folder):
        install(folder, "--no-warn-conflicts", *libraries)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
