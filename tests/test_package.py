"""The last commit as users get it: built from a git URL, and then installed, or packed in each way."""

import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from hosts import require_namespaces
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
    """A folder with a model, both prefixes and the packages, and no longer the clone that they came from."""
    folder = tmp_path_factory.mktemp("outside")
    clone = folder / "a clone"
    run("git", "clone", "--quiet", ROOT.as_uri(), clone)
    settings = ["BUILD=build", "DESTDIR=", f"PREFIX={folder / 'installed'}"]
    settings += ["CMAKE_FLAGS=-DCMAKE_BUILD_TYPE=None"]  # optimising would take most of the time
    # pip builds with Ninja, and all other tests with make.
    with_ninja = {"MAKEFLAGS": "", "CMAKE_GENERATOR": "Ninja"}
    run("make", "install", "package", *settings, cwd=clone, env=with_ninja, timeout=900)
    (package,) = clone.glob("build/yoke-*.tar.gz")
    (folder / "unpacked").mkdir()
    run("tar", "-xf", package, "-C", folder / "unpacked", "--strip-components=1")
    same_build = "WHEEL_FLAGS=-C build-dir=build -C cmake.build-type=None"
    run("make", "wheel", *settings, same_build, cwd=clone, env=with_ninja, timeout=900)
    for package in [*clone.glob("build/wheel/*.whl"), *clone.glob("build/*.deb")]:
        shutil.copy(package, folder)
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


def test_a_prefix_has_man_pages_and_completions(prefix):
    for path in "man/man1/yoke-server.1", "bash-completion/completions/yoke", "zsh/site-functions/_yoke":
        assert "decode" in (prefix / "share" / path).read_text()


SCRIPT = """
from yoke import generate, load
model, tokenizer = load("/model", quantize="nvfp4", ranks=2, split="tensor")
prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], add_generation_prompt=True)
print(generate(model, tokenizer, prompt, max_tokens=8))
"""
MAIN_JOB = [
    "generate",
    "--quantize",
    "nvfp4",
    "--ranks",
    2,
    "--split",
    "tensor",
    "-p",
    "Hello",
    "-m",
    8,
    "--temp",
    0,
]
# The words after these run in the root that is given first.
ENTER = """for place in dev proc; do mkdir -p "$0/$place"; mount --rbind /$place "$0/$place"; done
exec chroot "$0" /usr/bin/env -i PATH=/venv/bin:/usr/bin:/bin HOME=/tmp "$@"
"""


def minimal_root(folder, *packages):
    """Debian's packages with all that they depend on, and nothing else. Gives the words that enter it."""
    require_namespaces(["apt-get", "chroot", "unshare"])
    root, archives = folder / "root", folder / "archives"
    for made in root / "tmp", archives / "partial":
        made.mkdir(parents=True)
    (folder / "status").touch()
    settings = [f"Dir::State::status={folder / 'status'}", f"Dir::Cache={folder}", "APT::Sandbox::User=root"]
    options = [word for setting in settings for word in ("-o", setting)]
    run(
        "apt-get",
        "-qq",
        *options,
        "install",
        "--download-only",
        "--no-install-recommends",
        "coreutils",
        *packages,
    )
    for package in [*archives.glob("*.deb"), *(one for one in packages if isinstance(one, Path))]:
        run("dpkg-deb", "--extract", package, root)
    return ["unshare", "--mount", "sh", "-ec", ENTER, root]


def test_the_wheel_runs_where_there_is_only_python(outside, real_model, tmp_path):
    enter = minimal_root(tmp_path, "python3-venv", "libstdc++6")  # which NumPy needs, and apt brings along
    root, (wheel,) = enter[-1], outside.glob("*.whl")
    assert "py3-none-manylinux" in wheel.name and not list(root.rglob("libcurl*"))
    shutil.copytree(real_model, root / "model")
    version = run(*enter, "python3", "-c", "import sys; print('%d.%d' % sys.version_info[:2])").stdout.strip()
    run(
        sys.executable,
        "-m",
        "pip",
        "download",
        "--only-binary=:all:",
        "--python-version",
        version,
        "-d",
        root / "wheels",
        wheel,
    )
    run(*enter, "python3", "-m", "venv", "/venv")
    run(*enter, "pip", "install", "--no-index", "--no-compile", "--find-links", "/wheels", "yoke")
    expected = yoke_json(*MAIN_JOB, "--model", real_model)["text"]
    assert (
        json.loads(run(*enter, "yoke", *MAIN_JOB, "--model", "/model", "--json").stdout)["text"] == expected
    )
    assert run(*enter, "python", "-c", SCRIPT).stdout == f"{expected}\n" and "Hello" in expected
    assert (root / "venv/share/man/man1/yoke.1").exists()


def test_the_deb_declares_all_that_it_needs(outside, real_model, tmp_path):
    enter = minimal_root(tmp_path, *outside.glob("*.deb"))
    shutil.copytree(real_model, enter[-1] / "model")
    answer = json.loads(run(*enter, "yoke", *MAIN_JOB, "--model", "/model", "--json").stdout)
    assert answer["tokens"] == yoke_json(*MAIN_JOB, "--model", real_model)["tokens"]
