import sys

import pytest
from support import ROOT, run

HEADERS = ["include/yoke/yoke.h", "src/base/a.h", "src/hub/a.h", "src/train/a.h", "tests/unit.h"]


def check(root, source, line, allowed):
    for name, text in (dict.fromkeys(HEADERS, "") | {source: line + "\n"}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    done = run(sys.executable, ROOT / "scripts/check_folders.py", root, status=0 if allowed else 1)
    assert (source in done.stdout) != allowed


@pytest.mark.parametrize(
    "source, include, allowed",
    [
        ("src/hub/b.c", '"base/a.h"', True),
        ("src/hub/b.c", '"a.h"', True),
        ("src/base/b.c", "<yoke/yoke.h>", True),
        ("tests/hub/b.c", '"unit.h"', True),
        ("examples/b.c", "<yoke/yoke.h>", True),
        ("src/base/b.c", '"hub/a.h"', False),
        ("src/base/b.c", '"../hub/a.h"', False),
        ("src/server/b.c", "<train/a.h>", False),
        ("src/hub/b.c", '"unit.h"', False),
        ("src/attic/b.c", "<stdio.h>", False),
        ("tests/base/b.c", '"hub/a.h"', False),
        ("examples/b.c", '"base/a.h"', False),
        ("include/yoke/b.h", '"base/a.h"', False),
    ],
)
def test_folders_see_only_those_before_them(tmp_path, source, include, allowed):
    check(tmp_path, source, f"#include {include}", allowed)


@pytest.mark.parametrize(
    "source, line, allowed",
    [
        ("src/base/system_linux.c", "#include <linux/capability.h>", True),
        ("src/base/system.h", "#ifdef __APPLE__", True),
        ("tests/hub/b.c", "#ifdef __APPLE__", True),
        ("src/hub/b.c", "#include <pthread.h>", True),
        ("src/hub/b.c", "#ifdef __aarch64__", True),
        ("src/hub/b.c", "#ifdef __linux__", False),
        ("src/base/b.c", "#elif defined(__aarch64__) && defined(__APPLE__)", False),
        ("src/hub/system.c", "#if __GLIBC_PREREQ(2, 30)", False),
        ("src/hub/b.c", "#include <sys/prctl.h>", False),
        ("src/hub/b.c", "#include <mach-o/dyld.h>", False),
        ("examples/b.c", "#include <linux/types.h>", False),
    ],
)
def test_only_the_system_files_know_the_system(tmp_path, source, line, allowed):
    check(tmp_path, source, line, allowed)
