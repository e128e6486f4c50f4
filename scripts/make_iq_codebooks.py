"""Writes src/weights/iq_codebooks.h from the `gguf` package, which has the constants of the format."""

import textwrap
from pathlib import Path

import numpy as np
from gguf import quants

TARGET = Path(__file__).resolve().parent.parent / "src/weights/iq_codebooks.h"
HEADING = """\
/* The codebooks of GGUF's IQ types, by Iwan Kawrakow and the ggml authors, under the MIT licence.
 * scripts/make_iq_codebooks.py writes this file from the `gguf` package.
 *
 * An entry has the rank of each of its magnitudes: the first four in the low halves of its bytes, and any
 * others in the high ones. IQ3_S has its entries from 256 on there, so that a byte finds the word. */
// clang-format off
"""


def codebook(name: str) -> str:
    kind = getattr(quants, name)
    kind.init_grid()
    ranks = np.asarray(np.searchsorted(kind.grid_map, kind.grid[0, 0]))
    ranks = np.hstack(np.split(ranks, 2)) if name == "IQ3_S" else ranks
    words = (ranks << np.array([0, 8, 16, 24, 4, 12, 20, 28])[: ranks.shape[1]]).sum(1)
    lines = textwrap.indent(textwrap.fill(" ".join(f"0x{word:08x}," for word in words), 106), "    ")
    return f"TABLE unsigned {name}_CODEBOOK[{len(words)}] = {{\n{lines}\n}};\n"


def text() -> str:
    return HEADING + "\n".join(map(codebook, ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]))


if __name__ == "__main__":
    TARGET.write_text(text())
