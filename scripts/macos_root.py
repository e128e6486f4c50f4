"""Fills the folder that cmake/macos.cmake builds against: macos_root.py FOLDER.

zig brings macOS's C library. Of each other library, this takes the headers that Linux has, and writes a stub
that names its symbols. So the linker finds what is undefined, and no header of glibc is in sight.
"""

import importlib.util
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

# For pkg-config's name of a library: the linker's, and its headers. Verbs are loaded at run time.
LIBRARIES = {
    "json-c": ("json-c", "json-c/*.h"),
    "libpcre2-8": ("pcre2-8", "pcre2.h"),
    "libutf8proc": ("utf8proc", "utf8proc.h"),
    "libcurl": ("curl", "curl/*.h"),
    "libsodium": ("sodium", "sodium.h sodium/*.h"),
    "libssl": ("ssl", "openssl/*.h"),
    "libcrypto": ("crypto", "openssl/crypto.h"),
    "libxxhash": ("xxhash", "xxhash.h"),
    "hwloc": ("hwloc", "hwloc.h hwloc/**/*.h"),
    "libedit": ("edit", "histedit.h"),
    "libmicrohttpd": ("microhttpd", "microhttpd.h"),
    "md4c-html": ("md4c-html", "md4c.h md4c-html.h"),
    "yaml-0.1": ("yaml", "yaml.h"),
    "libjpeg": ("jpeg", "jpeglib.h jconfig.h jmorecfg.h jerror.h"),
    "libpng": ("png", "png.h pngconf.h pnglibconf.h"),
    "libwebp": ("webp", "webp/*.h"),
    "libwebpdemux": ("webpdemux", "webp/demux.h"),
    "libgif": ("gif", "gif_lib.h"),
    "libibverbs": (None, "infiniband/*.h rdma/ib_user_*.h"),
}

# rdma-core's headers stand in for Apple's, and want these of the kernel.
KERNEL_TYPES = (
    "#pragma once\n#include <stdint.h>\n#define __aligned_u64 __u64 __attribute__((aligned(8)))\n"
) + "".join(
    f"typedef uint{bits}_t __u{bits}, __be{bits};\ntypedef int{bits}_t __s{bits};\n"
    for bits in (8, 16, 32, 64)
)

# zig takes extensions only after a processor's name. Unasked, it would add UBSan and debugging data, and
# spend seconds on building a runtime library that macOS has already.
COMPILER = """for word; do
    shift
    case $word in -march=armv8.2-a*) word=-mcpu=apple_m1${{word#-march=armv8.2-a}} ;; esac
    set -- "$@" "$word"
done
export ZIG_GLOBAL_CACHE_DIR={root}/cache ZIG_LOCAL_CACHE_DIR={root}/cache
exec {zig} cc -target aarch64-macos -g0 -fno-sanitize=undefined -rtlib=none \\
    -isystem {root}/include -L {root}/lib "$@"
"""


def ask(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def write(path: Path, text: str) -> None:
    """Leaves a file alone if it would not change, so that nothing is built again."""
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def find_zig() -> str:
    if program := shutil.which("zig"):
        return program
    package = importlib.util.find_spec("ziglang")
    if not package or not package.origin:
        sys.exit(f"There is no zig on the PATH, and {sys.executable} lacks the package ziglang.")
    return str(Path(package.origin).with_name("zig"))


def add_tools(root: Path) -> None:
    zig = shlex.quote(find_zig())
    scripts = {name: f'exec {zig} {name} "$@"\n' for name in ("ar", "ranlib")}
    scripts["cc"] = COMPILER.format(zig=zig, root=shlex.quote(str(root)))
    for name, script in scripts.items():
        write(root / "bin" / name, "#!/bin/sh\n" + script)
        (root / "bin" / name).chmod(0o755)


def add_headers(root: Path, folder: Path, pattern: str) -> int:
    headers = list(folder.glob(pattern))
    for header in headers:
        link = root / "include" / header.relative_to(folder)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(header.resolve())
    return len(headers)


def write_stub(root: Path, name: str, symbols: list[str]) -> None:
    write(
        root / f"lib/lib{name}.tbd",
        f"--- !tapi-tbd\ntbd-version: 4\ntargets: [ arm64-macos ]\ninstall-name: '@rpath/lib{name}.dylib'\n"
        f"exports:\n  - targets: [ arm64-macos ]\n    symbols: [ {', '.join(symbols)} ]\n...\n",
    )


def add_stub(root: Path, module: str, name: str) -> None:
    library = Path(ask("pkg-config", "--variable=libdir", module)) / f"lib{name}.so"
    rows = ask("nm", "--dynamic", "--defined-only", library).splitlines()
    write_stub(root, name, sorted({"_" + row.split()[-1].partition("@")[0] for row in rows}))
    version = ask("pkg-config", "--modversion", module)
    write(
        root / f"lib/pkgconfig/{module}.pc",
        f"Name: {module}\nDescription: A stub\nVersion: {version}\nLibs: -l{name}\n",
    )


def main(root: Path) -> None:
    add_tools(root)
    write(root / "include/linux/types.h", KERNEL_TYPES)
    write_stub(root, "iconv", ["_iconv", "_iconv_close", "_iconv_open"])  # on Linux these are in libc
    # Debian keeps the headers that depend on the processor in a folder of its own.
    shared = [Path("/usr/include"), Path("/usr/include") / ask("cc", "-dumpmachine")]
    for module, (name, patterns) in LIBRARIES.items():
        folders = [*shared, Path(ask("pkg-config", "--variable=includedir", module))]
        for pattern in patterns.split():
            if not sum(add_headers(root, folder, pattern) for folder in folders):
                sys.exit(f"Found no {pattern} of {module}.")
        if name:
            add_stub(root, module, name)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
