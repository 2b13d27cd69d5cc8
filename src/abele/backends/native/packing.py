"""How the operands of a narrow product lie in 32-bit words. `emit/narrow.h` packs and multiplies them.

The depth goes in steps of 64 numbers. The left operand lies as `[row, step, word]`, and the right as
`[panel, step, word, column]`, with 16 columns to a panel. So one packed copy serves any number of rows, at any width.
"""

from typing import Literal, NamedTuple

import torch

from abele.backends.native.target import Target
from abele.ops.formats import Format

STEP, PANEL = 64, 16


class Packing(NamedTuple):
    #: What is multiplied. SCALED: bytes by integers, both with a scale for each block. WHOLE: bytes by bytes, exactly.
    #: HALVES: pairs of bfloat16. REALS: float32 by integers that have a scale, and maybe an offset, for each block.
    #: FLOAT16: float32 by float16, of which a word has two neighbouring columns.
    dot: Literal["SCALED", "WHOLE", "HALVES", "REALS", "FLOAT16"]
    #: Of a number of the right operand, and how many of them share a scale.
    bits: int
    block: int
    #: The words of one step of a row, and of a column. The numbers come first, and then their scales and the like.
    row: int
    column: int
    #: How a code gives its level, as in a `Format`.
    rise: int = 1024
    bend: int = 0

    @property
    def total(self) -> torch.dtype:
        return torch.int32 if self.dot == "WHOLE" else torch.float32

    @property
    def name(self) -> str:
        """Its type in C++."""
        return f"Packing<{', '.join(map(str, self))}>"

    def tile(self, rows: int, target: Target) -> tuple[int, int]:
        """The rows and the vectors of a register tile, which has whole panels."""
        if rows == 1:  # It is bound by memory, which delivers one long run soonest.
            return 1, PANEL // target.width
        each = 2 if self.dot == "SCALED" else 1  # It keeps a block's sum beside the whole one.
        wide = {16: 5 - each, 8: 2}.get(target.width, 4)
        high = min((target.registers - 2 - wide) // (each * wide), 6)
        return -(-rows // -(-rows // high)), wide


#: Its rows are unsigned, and are read where they lie. A column has its sum so far after each step.
WHOLE = Packing("WHOLE", 8, STEP, STEP // 4, STEP // 4 + 1)
HALVES = Packing("HALVES", 16, STEP, STEP // 2, STEP // 2)
FLOAT16 = Packing("FLOAT16", 16, STEP, STEP, STEP // 2)


def scaled(form: Format) -> Packing:
    """A row has a scale and a first sum for each block. A column has two scales to a word."""
    blocks = STEP // form.block
    row, column = STEP // 4 + 2 * blocks, STEP * form.bits // 32 + -(-blocks // 2)
    return Packing("SCALED", form.bits, form.block, row, column, *form.level)


def reals(bits: int, block: int, has_offsets: bool) -> Packing:
    return Packing("REALS", bits, block, STEP, STEP * bits // 32 + STEP // block * (1 + has_offsets))
