"""Checks that C files include only their own folder and those before it: check_folders.py [ROOT].

tests/MODULE may include what src/MODULE may, and the tests' own headers. Examples see include/yoke alone.
In the library and the program, only src/base/system* may hold what one operating system alone has.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Modules on one level do not see each other.
LEVELS = (
    "base comm text hub image weights graph device models plan launch doctor,fetch node,worker engine "
    "train api server cli fuzz"
)
# The server stands on the public API, as any other program could.
ONLY_INCLUDES = {"server": {"public", "base", "server"}}
LEVEL_OF = {"public": 0} | {
    module: level for level, modules in enumerate(LEVELS.split(), 1) for module in modules.split(",")
}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')
SYSTEM_MACRO = re.compile(r"\b(__(linux|gnu_linux|APPLE|MACH|GLIBC|unix)\w*|TARGET_OS_\w+)")
SYSTEM_HEADER = re.compile(
    r"(linux|asm|mach|mach-o|malloc|pthread|dispatch|os|IOKit|CoreFoundation)/.*"
    r"|(malloc|endian|byteswap|features|xlocale|libproc)\.h"
    r"|sys/(auxv|epoll|event|eventfd|inotify|prctl|sendfile|signalfd|syscall|sysctl|sysinfo|timerfd|vfs)\.h"
)


def module_of(path: Path) -> str:
    """Of a path from the root. A file that lies directly in tests/ serves every module."""
    top, folder = path.parts[:2]
    if top == "tests" and len(path.parts) == 2:
        return "base"
    return folder if top in ("src", "tests") else "public"


def may_include(source: Path, header: Path) -> bool:
    if header.parts[0] == "tests" and source.parts[0] != "tests":
        return False
    inner, outer = module_of(header), module_of(source)
    if outer in ONLY_INCLUDES:
        return inner in ONLY_INCLUDES[outer]
    return inner == outer or LEVEL_OF.get(inner, len(LEVEL_OF)) < LEVEL_OF[outer]


def system_specific(line: str) -> str | None:
    if (header := INCLUDE.match(line)) and SYSTEM_HEADER.fullmatch(header[1]):
        return header[1]
    return macro[0] if (macro := SYSTEM_MACRO.search(line)) else None


def findings(root: Path, source: Path) -> Iterator[str]:
    if module_of(source) not in LEVEL_OF:
        yield f"{source}: its folder is not among the levels of scripts/{Path(__file__).name}"
        return
    portable = source.parts[0] != "tests" and not str(source).startswith("src/base/system")
    for number, line in enumerate((root / source).read_text().splitlines(), 1):
        if portable and (name := system_specific(line)):
            yield f"{source}:{number}: {name} is not on every system; put its use behind src/base/system.h"
        if match := INCLUDE.match(line):
            places = (root / place / match[1] for place in (source.parent, "include", "src", "tests"))
            header = next((place.resolve() for place in places if place.is_file()), None)
            if header and not may_include(source, header.relative_to(root)):
                yield f"{source}:{number}: {source.parent} may not include {header.relative_to(root)}"


def main(root: Path) -> int:
    sources = [
        path for top in ("include", "src", "tests", "examples") for path in root.glob(f"{top}/**/*.[ch]")
    ]
    found = [finding for source in sorted(sources) for finding in findings(root, source.relative_to(root))]
    print("\n".join(found) or f"folder rule: {len(sources)} files are clean")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if len(sys.argv) > 1 else ".").resolve()))
