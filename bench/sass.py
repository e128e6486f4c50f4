"""Reads a CUDA kernel's loops from NVIDIA's disassembler, in the encoding of Volta to Hopper."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

WARP_LANES = 32
LINE = re.compile(
    r"^(?P<label>\.L_\w+):|\*/\s+(?:@!?U?P\w+ )?(?P<opcode>[A-Z][\w.]*)(?P<operands>[^;\n]*);"
    r".*\n\s*/\* (?P<high>0x\w+)",
    re.MULTILINE,
)
# The unit for integer additions, logic, shifts and selections takes 16 lanes a cycle, and so half a warp.
INTEGER_ALU = (
    "LOP3",
    "SHF",
    "PRMT",
    "IADD3",
    "VIADD",
    "LEA",
    "ISETP",
    "SEL",
    "VIMNMX",
    "MOV",
    "FSEL",
    "FSETP",
)


@dataclass(frozen=True)
class Instruction:
    opcode: str
    control: int  # the upper half of its encoding

    @property
    def scoreboard(self) -> int:
        """The one of six counters that it holds until its result has arrived."""
        return self.control >> 46 & 7

    def waits_for(self, scoreboard: int) -> bool:
        return bool(self.control >> 52 >> scoreboard & 1)

    @property
    def weight_bytes(self) -> int:
        """That a warp loads. Weights are the only loads marked evict-first."""
        bits = re.fullmatch(r"LDG\.E\.EF(?:\.(\d+))?.*", self.opcode)
        return int(bits[1] or 32) // 8 * WARP_LANES if bits else 0


@dataclass(frozen=True)
class Loop:
    """Every instruction between a label and a branch back to it, as if no branch within were taken."""

    instructions: list[Instruction]

    def count(self, *prefixes: str) -> int:
        return sum(instruction.opcode.startswith(prefixes or "") for instruction in self.instructions)

    def weight_bytes_in_flight(self) -> list[int]:
        """At each point of a round where the warp waits for global memory, once the loop is under way."""
        pending: dict[int, int] = {}
        found: list[int] = []
        for _ in range(2):
            found = []
            for instruction in self.instructions:
                awaited = [scoreboard for scoreboard in pending if instruction.waits_for(scoreboard)]
                found += [sum(pending.values())] if awaited else []
                for scoreboard in awaited:
                    del pending[scoreboard]
                if instruction.opcode.startswith("LDG"):
                    held = pending.get(instruction.scoreboard, 0)
                    pending[instruction.scoreboard] = held + instruction.weight_bytes
        return found


def inner_loop(nvdisasm: Path, cubin: Path) -> Loop:
    """The shortest of the loops with the most matrix instructions."""
    text = subprocess.check_output(
        [nvdisasm, "--print-code", "--print-instruction-encoding", cubin], text=True
    )
    instructions: list[Instruction] = []
    labels: dict[str, int] = {}
    loops = []
    for line in LINE.finditer(text):
        if line["label"]:
            labels[line["label"]] = len(instructions)
            continue
        instructions.append(Instruction(line["opcode"], int(line["high"], 16)))
        target = re.search(r"\.L_\w+", line["operands"])
        if line["opcode"].startswith("BRA") and target and target[0] in labels:
            loops.append(Loop(instructions[labels[target[0]] :]))
    return max(loops, key=lambda loop: (loop.count("HMMA"), -loop.count()))
