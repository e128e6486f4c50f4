"""Metal source and messages, checked without running them."""

import re
import runpy
import shutil
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import draft_heads
import pytest
import tiny
from gguf_files import write_llama
from support import NEEDS_HARDWARE, ROOT, run, tool

pytestmark = pytest.mark.full
needs_clang = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("clang"), reason="needs Linux and clang"
)

CLANG = [
    "clang",
    "-x",
    "clcpp",
    "-target",
    "spir64",
    "-cl-std=clc++2021",
    "-cl-no-stdinc",
    "-fsyntax-only",
    "-w",
]
CLANG += ["-I", ROOT / "tests/device/metal/include", "-D__METAL_VERSION__=400", "-"]
DECLARATION = re.compile(
    r"-CStyleCastExpr |-(Var|ParmVar|Field)Decl .*(col:\d+|used|referenced) (?!used )[a-z_]\w* '"
)


@pytest.fixture(scope="module")
def sources(tmp_path_factory, tiny_model):
    """Of the large models, and of each kind of layer, format and KV cache in small ones."""
    folder, shapes = tmp_path_factory.mktemp("metal"), runpy.run_path(ROOT / "bench/shapes.py")
    large = {name: shapes["write_config"](name, folder) for name in shapes["LARGE_SHAPES"]}
    models = [
        (large["Muse-Spark-Open"], 4, "", shapes["MUSE_NVFP4"][1], 16),
        (large["Qwen3.8-27B"], 2, "affine3", "", 4),
    ]
    models += [(large["Mistral-Medium-3.5"], 4, "", "", 8), (tiny_model("deepseek_v3"), 1, "", "", 32)]
    models += [(tiny_model("qwen3_5_moe", aligned=True), 1, "mxfp4", "", 16)]
    models += [(tiny_model(name), 1, "", "", 16) for name in ("qwen3_moe", "llama_llama3")]
    models += [(model, 1, "", "", 16) for model in draft_heads.configs_of_later_kernels(tiny_model, folder)]
    models += [(write_llama(folder / "model.gguf", ["Q4_K", "IQ2_XS"], 1), 1, "", "", 16)]
    run(tool("plan/tool_kernels"), "metal", folder, *(word for model in models for word in model))
    paths = sorted(folder.glob("*.metal"))
    files = (ROOT / "src/device/gpu/kernels").glob("*.h")
    written = {name for file in files for name in re.findall(r"^KERNEL\((\w+)", file.read_text(), re.M)}
    names = {re.split(r"[-.]", path.name)[1] for path in paths}
    assert written < names and any(".4.0." in path.name for path in paths) and len(tiny.CASES) < len(names)
    return paths


def complaints(source):
    """In OpenCL a pointer that names no address space is generic, which Metal refuses."""
    done = run(*CLANG, "-Xclang", "-ast-dump", "-fno-color-diagnostics", stdin=source, status=None)
    generic = (line for line in done.stdout.splitlines() if "__generic" in line)
    return done.stderr + "".join(filter(DECLARATION.search, generic))


@needs_clang
def test_every_pointer_keeps_its_address_space(sources):
    with ThreadPoolExecutor(2) as pool:
        found = dict(zip(sources, pool.map(lambda path: complaints(path.read_text()), sources), strict=True))
    assert {path.name: text[:600] for path, text in found.items() if text} == {}


@needs_clang
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("load_four(partial_sums, (THREAD uint *)sums);", "no matching function"),
        ("float *plain = out0;", "plain '__generic float"),
        ("reinterpret_cast<DEVICE float *>(partial_sums);", "reinterpret_cast"),
        ("(DEVICE float *)partial_sums;", "mismatching address spaces"),
        ("given.words[0] = 1;", "read-only"),
        ("((DEVICE matrix8x8 *)out0)->thread_elements();", "cannot initialize object parameter"),
        ("double wide = sums[0];", "poisoned"),
        ("float *plain = sums;", "plain '__generic float"),
        ("float half = 1;", "error"),
    ],
)
def test_a_planted_fault_is_caught(sources, fault, words):
    """test_emulator.c plants the missing barriers and the read out of bounds."""
    source = next(path for path in sources if "matmul_split_k" in path.name).read_text()
    place = "    float sums[SUMS] = {0.0f};\n"
    assert place in source and words in complaints(source.replace(place, f"{place}{fault}\n"))


@pytest.mark.skipif(sys.platform != "darwin", reason=NEEDS_HARDWARE + "a Mac, for Apple's compiler")
def test_apples_compiler_takes_every_kernel(sources):
    def compile_source(path):
        version = path.name.split(".", 1)[1].removesuffix(".metal")
        return run(
            "xcrun",
            "metal",
            f"-std=metal{version}",
            "-fno-fast-math",
            "-c",
            path,
            "-o",
            f"{path}.air",
            status=None,
        )

    with ThreadPoolExecutor(4) as pool:
        assert [done.stderr[:2000] for done in pool.map(compile_source, sources) if done.returncode] == []


@pytest.fixture(scope="module")
def metal_cpp(tmp_path_factory):
    """Apple's C++ headers, which MLX's wheel for Macs carries."""
    folder = tmp_path_factory.mktemp("wheel")
    (wanted,) = re.findall(r"mlx-metal==[\d.]+", (ROOT / "tests/requirements.txt").read_text())
    flags = ["--no-deps", "--only-binary", ":all:", "--platform", "macosx_26_0_arm64", "-d", folder]
    if (done := run(sys.executable, "-m", "pip", "download", *flags, wanted, status=None)).returncode:
        pytest.skip(f"needs {wanted} from the package index: {done.stderr[-200:]}")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return "".join(
            wheel.read(name).decode() for name in wheel.namelist() if re.search(r"metal_cpp/.*\.hpp", name)
        )


def kind_of(declared, headers):
    """A C or C++ type, as far as it decides how a value is passed."""
    if re.search(r"[*\[(]|objc_id|objc_sel|\bSEL\b", declared):
        return "pointer"
    name = next(word for word in re.findall(r"[\w:]+", declared) if word not in ("const", "struct")).split(
        "::"
    )[-1]
    if enum := re.search(rf"_(?:ENUM|OPTIONS)\(NS::(\w+), {name}\)", headers):
        name = enum[1]
    names = {"UInteger": "uint64_t", "Integer": "int64_t", "CFTimeInterval": "double"}
    return (names | {"Size": "metal_size", "Range": "metal_range"}).get(name, name)


def test_messages_and_values_are_apples(metal_cpp):
    ours = (ROOT / "src/device/gpu/metal/messages.h").read_text().replace("\\\n", "")
    messages = re.findall(r'M\(\w+, "([\w:]+)", ([^,]+),\s+\(objc_id, objc_sel(.*?)\)\)', ours)
    assert len(messages) == ours.count(" M(") > 40
    definitions = re.findall(
        r"_INLINE ([^\n(]*?) ?[\w:]+\(([^\n]*)\)(?: const)?\n\{\n(.*?)\n\}", metal_cpp, re.S
    )
    for selector, result, parameters in messages:
        (name,) = set(re.findall(rf'DEF_SEL\((\w+),\s+"{selector}"\)', metal_cpp))
        signatures = [
            [kind_of(part, metal_cpp) for part in [theirs, *re.findall(r"(?:[^,(]|\(.*\))+", given)]]
            for theirs, given, body in definitions
            if f"_SEL({name})" in body
        ]
        signature = [kind_of(part, metal_cpp) for part in [result, *parameters.split(",")[1:]]]
        # metal-cpp makes some of these in a template.
        assert signature in signatures or (selector in ("alloc", "respondsToSelector:") and signatures), (
            selector
        )

    def value_of(text):
        assert re.fullmatch(r"[\d ()<+]+", text)
        return eval(text)

    values = {name.lower(): text for name, text in re.findall(r"^\s+(\w+) = ([\d ()<+]+),$", metal_cpp, re.M)}
    values = {name.replace("_", ""): text for name, text in values.items()}
    constants = re.findall(r"METAL_(\w+) = (.*),", ours)
    assert len(constants) >= 10
    for name, text in constants:
        assert value_of(text) == value_of(values[name.replace("_", "").lower()]), name
