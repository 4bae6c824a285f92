"""Blocks as LaTeX, for ``\\input`` in a manuscript."""

import re
import unicodedata
from collections.abc import Sequence

from qformula.optional import need
from qformula.report.cells import indent, shares, widths

PREFACE = r"% Needs \usepackage{array, booktabs, longtable, amssymb}"
# How many characters fit in a line of an article. A table takes the first size that holds it.
_ROOM = {"small": 80, "footnotesize": 88, "scriptsize": 92}

# TeX's own characters, Greek, and symbols. LaTeX reads accented letters as they are.
_SPECIAL = re.compile("[#$%&<>\\\\^_{}~\xa0\u0370-\u03ff\u2000-\u27ff]|[][*|\"'`]|([-,])(?=\\1)")
_LITERAL = {
    # At the start of a row, these would be read as an option of the line break before them.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    # These would print as other characters, alone or in pairs.
    "~": r"$\sim$",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "'": r"\textquotesingle{}",
    "`": r"\textasciigrave{}",
    "-": r"-\kern0pt{}",
    ",": r",\kern0pt{}",
}
_MINUS = re.compile(r"(?:(?<![^\s(])|(?<=\{\[\}))-(?=\d|Inf)")


def escape(text: str) -> str:
    encode = need("pylatexenc.latexencode", "Writing LaTeX").unicode_to_latex
    escaped = _SPECIAL.sub(
        lambda m: _LITERAL.get(m[0]) or f"{{{encode(m[0], unknown_char_warning=False)}}}",
        unicodedata.normalize("NFC", text.strip(" ")),
    )
    return _MINUS.sub("$-$", escaped)


def _indented(text: str) -> str:
    return (rf"\hspace*{{{indent(text) / 2:g}em}}" if indent(text) else "") + escape(text)


def heading(text: str) -> str:
    return rf"\subsubsection*{{\raggedright {escape(text)}}}"


def lines(statements: Sequence[str]) -> str:
    body = (rf"\noindent\hangindent=1em {_indented(line)}\par" for line in statements)
    return "\n".join([r"{\small\raggedright", *body, "}"])


def grid(header: Sequence[str], rows: Sequence[Sequence[str]], align: str, caption: str) -> str:
    count = len(align)
    sizes = widths([header, *rows], count)
    fitting = (font for font, room in _ROOM.items() if sum(shares(sizes, align, room)) < 1.01)
    font = next(fitting, "scriptsize")
    parts, room = shares(sizes, align, _ROOM[font]), _ROOM[font]
    wraps = [share * room < size + 1 for share, size in zip(parts, sizes, strict=True)]
    columns = "".join(
        _paragraph(share) if wrap else "l" if side == "<" else "r"
        for side, share, wrap in zip(align, parts, wraps, strict=True)
    )

    def line(row: Sequence[str]) -> str:
        if len(row) < count:
            column = "l" if len(row[0]) < room - 10 else _paragraph(1)
            return rf"\multicolumn{{{count}}}{{{column}}}{{\itshape {_indented(row[0])}}} \\*"
        cells = []
        for cell, side, wrap in zip(row, align, wraps, strict=True):
            text = _indented(cell) if side == "<" else escape(cell)
            cells.append(text.replace(":", r":\allowbreak{}") if wrap else text)
        return " & ".join(cells) + r" \\"

    head = [r"\toprule", *([line(header), r"\midrule"] if header else [])]
    return "\n".join([
        rf"{{\{font}\setlength{{\tabcolsep}}{{0.4em}}",
        rf"\begin{{longtable}}[l]{{{columns}}}",
        *([rf"\caption{{{escape(caption)}}} \\", *head, r"\endfirsthead"] if caption else []),
        *head, r"\endhead", r"\bottomrule", r"\endfoot",
        *map(line, rows),
        r"\end{longtable}",
        # A longtable takes a number even if it shows none.
        "}" if caption else r"\addtocounter{table}{-1}}",
    ])  # fmt: skip


def _paragraph(share: float) -> str:
    width = rf"\dimexpr {share:.3f}\linewidth-2\tabcolsep\relax"
    return rf">{{\raggedright\arraybackslash}}p{{{width}}}"
