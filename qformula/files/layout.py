"""Finding the table among a text file's or a worksheet's rows."""

from array import array
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from qformula.errors import DataError, listing
from qformula.files.cells import tidy

Row = tuple[int, Sequence[Any]]  # its number in the file, and its cells; a blank cell is ""

SAMPLE_ROWS = 200
_EMPTY = "The file needs a header row and at least one row of data."


class Layout:
    """A header, and the rows below it without the empty ones and the last `footer`."""

    def __init__(self, rows: Iterable[Row], unit: str, footer: int | None) -> None:
        self.unit = unit  # "Line" or "Row"
        self.numbers = array("q")  # of the rows that `body` has given
        self._footer = footer or 0
        rows = (row for row in rows if any(_texts(row[1])))
        sample = list(islice(rows, SAMPLE_ROWS))
        if not sample:
            raise DataError(_EMPTY)
        start = _header_row([cells for _, cells in sample])
        titles = (" ".join(filter(None, _texts(cells))) for _, cells in sample[:start])
        self.provenance = next((title for title in titles if "simulated" in title.casefold()), "")
        number, cells = sample[start]
        self._where = f"{unit.lower()} {number}"
        self._rows = chain(sample[start + 1 :], rows)
        self.header = [tidy(str(cell)) for cell in cells]
        while not self.header[-1]:
            self.header.pop()
        require_distinct(filter(None, self.header), f"The header ({self._where})")

    def body(self) -> Iterator[Sequence[Any]]:
        """Each row's cells, as many as the header's."""
        width = len(self.header)
        waiting: deque[Row] = deque()
        for row in self._rows:
            waiting.append(row)
            if len(waiting) <= self._footer:
                continue
            number, cells = waiting.popleft()
            if len(cells) != width:
                if len(cells) < width or any(_texts(cells[width:])):
                    raise DataError(
                        f"{self.unit} {number} has {len(cells)} cells, but the header"
                        f" ({self._where}) has {width}. Name every column, and in a text file quote"
                        " cells that hold the separator. Remove notes, or if they are below the"
                        " table give their number of rows as the footer option."
                    )
                cells = cells[:width]
            self.numbers.append(number)
            yield cells
        if not self.numbers:
            raise DataError(_EMPTY)

    def named(self, columns: Iterable[Sequence[Any]]) -> Iterator[tuple[str, np.ndarray]]:
        """The body's columns with their names. One with neither name nor values is left out."""
        for j, (name, cells) in enumerate(zip(self.header, columns, strict=True)):
            if not name and any(_texts(cells)):
                name = f"column_{j + 1}"
                while name in self.header:
                    name += "_"
            if name:
                yield name, np.array(cells, dtype=object)


def _header_row(rows: Sequence[Sequence[Any]]) -> int:
    """A title fills a cell or two. The header fills about as many as the fullest row does or, where
    that row has notes beside it, every column that most rows fill."""
    used = [{j for j, text in enumerate(_texts(cells)) if text} for cells in rows]
    fullest = max(map(len, used))
    enough = max(fullest - 1, min(2, fullest))
    usual = {j for j, count in Counter(chain(*used)).items() if 2 * count > len(rows)}
    return next(
        i for i, own in enumerate(used) if len(own) >= enough or (len(usual) > 2 and own >= usual)
    )


def filled(cells: Iterable[Any]) -> int:
    return sum(map(bool, _texts(cells)))


def require_distinct(names: Iterable[str], whose: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{whose} repeats {listing(repeated)}. Rename one.")


def _texts(cells: Iterable[Any]) -> Iterator[str]:
    return map(str.strip, map(str, cells))
