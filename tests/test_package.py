"""The last commit as users get it: built from a git URL, then installed, or packed and unpacked."""

import json
import os
import re
import shlex
import shutil
import sys

import pytest
from support import ROOT, run, yoke_json
from tiny import text_model

pytestmark = [pytest.mark.full, pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git clone")]

EXAMPLE = ROOT / "examples/generate.c"
PROJECT = """
cmake_minimum_required(VERSION 3.20)
project(user C)
find_package(yoke 0.1 REQUIRED)
add_executable(generate generate.c)
target_link_libraries(generate PRIVATE yoke::yoke)
"""


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    """A folder with a model and both prefixes, and no longer the clone that they came from."""
    folder = tmp_path_factory.mktemp("outside")
    clone = folder / "a clone"
    run("git", "clone", "--quiet", ROOT.as_uri(), clone)
    settings = ["BUILD=build", "DESTDIR=", f"PREFIX={folder / 'installed'}"]
    settings += ["CMAKE_FLAGS=-DCMAKE_BUILD_TYPE=None"]  # optimising would take most of the time
    run("make", "install", "package", *settings, cwd=clone, env={"MAKEFLAGS": ""}, timeout=900)
    (package,) = clone.glob("build/yoke-*.tar.gz")
    (folder / "unpacked").mkdir()
    run("tar", "-xf", package, "-C", folder / "unpacked", "--strip-components=1")
    shutil.rmtree(clone)
    text_model(folder / "model")
    return folder


@pytest.fixture(params=["installed", "unpacked"])
def prefix(outside, request):
    return outside / request.param


def pkg_config(prefix, *questions):
    (file,) = prefix.rglob("yoke.pc")
    search = os.pathsep.join([str(file.parent), os.environ.get("PKG_CONFIG_PATH", "")])
    return shlex.split(run("pkg-config", *questions, "yoke", env={"PKG_CONFIG_PATH": search}).stdout)


def test_the_program_generates_over_two_ranks(outside, prefix):
    question = ["generate", "--model", "model", "--prompt", "Hello", "-m", 8, "--seed", 1]
    answer = json.loads(run(prefix / "bin/yoke", *question, "--ranks", 2, "--json", cwd=outside).stdout)
    assert answer["text"] and answer["tokens"] == yoke_json(*question, cwd=outside)["tokens"]
    assert run(prefix / "bin/yoke", "--version").stdout.split() == [
        "yoke",
        *pkg_config(prefix, "--modversion"),
    ]


def test_the_example_builds_through_pkg_config(outside, prefix, tmp_path):
    (libraries,) = pkg_config(prefix, "--variable=libdir")
    flags = [*pkg_config(prefix, "--cflags", "--libs"), f"-Wl,-rpath,{libraries}"]
    run("cc", "-std=c11", "-Wall", "-Werror", EXAMPLE, "-o", tmp_path / "generate", *flags)
    assert run(tmp_path / "generate", "model", "Hello", cwd=outside).stdout.strip()


def test_the_example_builds_through_cmake(outside, prefix, tmp_path):
    shutil.copy(EXAMPLE, tmp_path)
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    run("cmake", "-S", ".", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path, env={"MAKEFLAGS": ""})
    assert run(tmp_path / "build/generate", "model", "Hello", cwd=outside).stdout.strip()


def test_the_library_exports_its_headers_and_nothing_else(prefix):
    code = "".join(header.read_text() for header in prefix.glob("include/yoke/*.h"))
    code = re.sub(r"/\*.*?\*/|^typedef[^;]*;", "", code, flags=re.DOTALL | re.MULTILINE)
    declared = set(re.findall(r"\b(yoke_\w+)\(", code))
    name, flags = (
        ("libyoke.dylib", ["-gU"]) if sys.platform == "darwin" else ("libyoke.so", ["-D", "--defined-only"])
    )
    symbols = run("nm", *flags, next(prefix.rglob(name))).stdout.splitlines()
    assert declared and {line.split()[-1].removeprefix("_") for line in symbols} == declared
