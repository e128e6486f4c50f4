"""Someone who knows the field finds the code by its terms."""

import re
from collections import defaultdict

import pytest
from support import ROOT

SOURCES = {str(path.relative_to(ROOT / "src")): path.read_text() for path in (ROOT / "src").rglob("*.[ch]")}
TERMS = {
    "KV cache": "engine/kv/block_pool.h",
    "prefill": "engine/schedule.c",
    "all-reduce": "comm/collectives.c",
    "tensor parallel": "graph/tensor_parallel.h",
    "speculative": "engine/speculative/speculation.h",
    "heartbeat": "worker/heartbeat.h",
    "prefix cache": "engine/kv/prefix_cache.h",
    "MoE": "models/blocks/moe.h",
    "MLA": "models/blocks/mla.h",
    "backward": "graph/gradient.h",
}


def title(name):
    """A file's name, and the comment that opens it."""
    text = SOURCES[name]
    return f"{name} {text.partition('*/')[0] if text.startswith('/*') else ''}"


@pytest.mark.parametrize("term", TERMS)
def test_a_term_leads_to_its_code(term):
    pattern = re.compile(re.sub("[ -]", "[-_ *\n]+", term), re.IGNORECASE)
    found = [name for name in SOURCES if pattern.search(title(name))]
    assert TERMS[term] in found and len(found) < 25


def test_no_struct_tag_has_two_meanings():
    places = defaultdict(set)
    for name, text in SOURCES.items():
        for tag in re.findall(r"\b(?:struct|enum|union) (\w+) \{", text):
            places[tag].add(name)
    del places["gpu_kernel"]  # one handle, which each GPU runtime defines for itself
    del places["superblock_lanes"]  # the same for each includer of superblock_unpack.h
    assert {tag: names for tag, names in places.items() if len(names) > 1} == {}
