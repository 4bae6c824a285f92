"""A report is a list of blocks, each of which prints as text or as HTML."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from textwrap import fill

import numpy as np

WIDTH = 88


@dataclass(frozen=True)
class Heading:
    text: str

    def as_text(self) -> str:
        return f"{self.text}\n{'-' * min(len(self.text), WIDTH)}"

    def as_html(self) -> str:
        return f"<h4>{escape(self.text)}</h4>"


@dataclass(frozen=True)
class Lines:
    """Statements, one to a line. Leading spaces indent."""

    lines: Sequence[str]

    def as_text(self) -> str:
        return "\n".join(
            fill(
                line,
                WIDTH,
                subsequent_indent=" " * (len(line) - len(line.lstrip()) + 2),
                break_long_words=False,
                break_on_hyphens=False,
            ).replace("\N{NO-BREAK SPACE}", " ")
            for line in self.lines
        )

    def as_html(self) -> str:
        body = "<br>".join(escape(line) for line in self.lines)
        return f'<p style="white-space: pre-wrap">{body}</p>'


@dataclass(frozen=True)
class Grid:
    """A table. `align` has '<' or '>' for each column; a row of one cell is a subheading."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str

    def as_text(self) -> str:
        rows = [row for row in (self.header, *self.rows) if row]
        full = [row for row in rows if len(row) > 1]
        widths = [max(len(row[j]) for row in full) for j in range(len(self.align))]
        return "\n".join(
            "  ".join(
                f"{cell:{a}{w}}" for cell, a, w in zip(row, self.align, widths, strict=False)
            ).rstrip()
            for row in rows
        )

    def as_html(self) -> str:
        def line(row: Sequence[str], tag: str) -> str:
            if len(row) == 1:
                span = len(self.align)
                return (
                    f'<tr><th colspan="{span}" style="text-align: left">{escape(row[0])}</th></tr>'
                )
            sides = ("left" if a == "<" else "right" for a in self.align)
            cells = (
                f'<{tag} style="text-align: {side}">{escape(cell.strip())}</{tag}>'
                for cell, side in zip(row, sides, strict=True)
            )
            return f"<tr>{''.join(cells)}</tr>"

        head = f"<thead>{line(self.header, 'th')}</thead>" if self.header else ""
        return (
            f"<table>{head}<tbody>{''.join(line(row, 'td') for row in self.rows)}</tbody></table>"
        )


Block = Heading | Lines | Grid


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as text, and as HTML in a notebook."""

    blocks: Sequence[Block]

    def __repr__(self) -> str:
        text = ""
        for before, block in zip((None, *self.blocks), self.blocks, strict=False):
            text += "" if before is None else "\n" if isinstance(before, Heading) else "\n\n"
            text += block.as_text()
        return text

    def _repr_html_(self) -> str:
        # The classes stop a notebook from reading a `$` in a label as mathematics.
        body = "\n".join(block.as_html() for block in self.blocks)
        return f'<div class="tex2jax_ignore mathjax_ignore">\n{body}\n</div>'


def number(value: float, scale: float) -> str:
    """Four decimals, unless the row's `scale` is so large or small that they would mislead."""
    if np.isnan(value):
        return "NA"
    if np.isinf(value):
        return "Inf" if value > 0 else "-Inf"
    if 0 < scale < 1e-3 or abs(value) >= 1e7:
        return f"{value:.3e}"
    return f"{round(value, 4) + 0.0:.4f}"


def row_of_numbers(values: Sequence[float]) -> list[str]:
    scale = max((abs(value) for value in values if np.isfinite(value)), default=0)
    return [number(value, scale) for value in values]


def p_value(value: float) -> str:
    return "NA" if np.isnan(value) else "<0.001" if value < 0.001 else f"{value:.3f}"


def percent(share: float) -> str:
    return f"{100 * share:.4g}%"
