"""Print what others wrote so that the terminal shows all of it, and obeys none of it."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence

from rich.cells import cell_len

_WIDEST_COLUMN = 60  # a longer cell sticks out, as it would push all other rows off the screen


def harmless(text: str) -> str:
    """Spell out control, bidi and other invisible characters, and those that stdout lacks."""
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def table(rows: Sequence[Sequence[str]], labels: int) -> Iterator[str]:
    """Yield its lines. The first `labels` columns are set left, and the others right."""
    cells = [[harmless(each) for each in row] for row in rows]
    widths = [min(max(map(cell_len, own)), _WIDEST_COLUMN) for own in zip(*cells, strict=True)]
    for row in cells:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        pairs = enumerate(zip(row, gaps, strict=True))
        yield "  ".join(cell + gap if at < labels else gap + cell for at, (cell, gap) in pairs)
