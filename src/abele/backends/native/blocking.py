"""Cuts a product into blocks that stay in a core's own cache.

A block of the operand that is read in vectors stays there while strips of rows, each one register tile high, pass it.
"""

from typing import NamedTuple

from abele.backends.native.target import Target

#: The shares of the cache for a block of vectors, and for the sums of a product that takes its depth in several blocks.
_VECTORS, _SUMS = 0.4, 0.3
#: A block is at least this many vectors wide, so that the rows are not read too often, and at most this many columns.
_NARROWEST, _WIDEST = 8, 512


class Blocks(NamedTuple):
    #: The steps of the outermost depth loop, the panels of columns and the strips of rows that a block has.
    steps: int
    panels: int
    strips: int


def pieces(size: int, most: int, unit: int = 1) -> int:
    """The size of the fewest, most even pieces of about `most`, as a multiple of `unit`."""
    return min(-(-size // (-(-size // max(most, 1)) * unit)) * unit, size)


def blocks_of(
    height: int, depth: tuple[int, int], columns: int, tile: tuple[int, int], copied: tuple[bool, bool], target: Target
) -> Blocks:
    """`depth` is the outermost loop, and all the others together."""
    room, panel = target.cache // 4, tile[1] * target.width
    strips, panels, (steps, inner) = -(-height // tile[0]), -(-columns // panel), depth
    # Where the rows are copied too, they need part of the room, and are copied again for each block of columns.
    narrowest = min(max(_NARROWEST * target.width * (1 + copied[0]), panel), panels * panel)
    chunk = int(room * _VECTORS) // (3 if copied[0] else 1)
    if (strips > 1 or any(copied)) and steps * inner * narrowest > chunk:
        steps = pieces(steps, chunk // (narrowest * inner), 1 if inner > 1 else target.width)
        panels = pieces(panels, narrowest // panel)
        strips = pieces(strips, int(room * _SUMS) // (panels * panel * tile[0]))
    else:
        panels = pieces(panels, min(max(chunk // (steps * inner), narrowest), _WIDEST) // panel)
    if copied[0]:
        strips = pieces(-(-height // tile[0]), min(strips, room // 4 // (steps * tile[0])))
    return Blocks(steps, panels, strips)
