"""Expand a formula's right side into terms.

formulaic does the algebra, on placeholder names, so it never sees the user's text.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from formulaic import Formula
from formulaic.errors import FormulaicError

from qformula import limits
from qformula.errors import FormulaError
from qformula.formula.syntax import Call, Constant, Name, Node, deparse


@dataclass(frozen=True)
class Terms:
    """A right side, expanded. Each term lists positions in `variables`; ``()`` is the intercept."""

    variables: tuple[Node, ...]
    terms: tuple[tuple[int, ...], ...]
    offsets: tuple[Node, ...]
    removed: tuple[Node, ...]  # written, but in no term


def expand(right: Node, dot: Sequence[str]) -> Terms:
    """Terms in R's order: by degree, with each term's variables in order of first appearance."""
    placeholders: dict[Node, int] = {}

    def variable(node: Node) -> str:
        return f"v{placeholders.setdefault(node, len(placeholders))}"

    def render(node: Node) -> tuple[str, int]:
        """formulaic's text for a node, and a bound on how many terms it multiplies out to."""
        match node:
            case Name("."):
                if not dot:
                    raise FormulaError("`.` stands for the other columns, but there are none.")
                return f"({' + '.join(variable(Name(name)) for name in dot)})", len(dot)
            case Constant(value):
                if isinstance(value, str) or value not in (0, 1):
                    raise FormulaError(
                        f"{deparse(node)} is not a term. Put arithmetic inside I(), and unusual"
                        " column names in backticks."
                    )
                return str(int(value == 1)), 1
            case Call("(", (inner,)):
                text, size = render(inner)
                return f"({text})", size
            case Call("^", (base, Constant(float(power)))) if 1 <= power < 1e6 and power % 1 == 0:
                text, size = render(base)
                power = min(int(power), size)
                return f"({text})**{power}", bounded(size ** min(power, 20))
            case Call("^", _):
                raise FormulaError(
                    f"In {deparse(node)}, ^ crosses terms and needs a positive whole number. For a"
                    f" power, write I({deparse(node)})."
                )
            case Call("%in%", (inner, outer)):
                text, size = render(inner)
                nest = dict.fromkeys(v for term in _expanded(render(outer)[0]) for v in term)
                return ":".join([f"({text})", *(f"v{v}" for v in nest)]), size
            case Call("+" | "-" | "*" | ":" | "/" as operator, args):
                texts, sizes = zip(*map(render, args), strict=True)
                if operator in "+-":
                    text = f" {operator} ".join(texts) if len(args) > 1 else operator + texts[0]
                    return text, bounded(sum(sizes))
                size = prod(sizes) + {"*": sum(sizes), ":": 0, "/": sizes[0]}[operator]
                return operator.join(f"({text})" for text in texts), bounded(size)
            case Call("|" | "~", _):
                raise FormulaError(
                    f"{deparse(node)} looks like a random effect, which is not supported. Use"
                    " cluster= for sites, or I(a | b) for a condition."
                )
        return variable(node), 1

    def bounded(size: int) -> int:
        if size > limits.TERM_PRODUCTS:
            raise FormulaError(
                f"The formula multiplies out to more than {limits.TERM_PRODUCTS:,} products. Cross"
                " fewer terms."
            )
        return size

    expanded = _expanded(render(_uncrossed(right))[0])
    written = list(placeholders)
    offsets = {v for v, node in enumerate(written) if _is_offset(node)}
    if any(len(term) > 1 and offsets.intersection(term) for term in expanded):
        raise FormulaError("An offset() cannot be part of an interaction. Add it on its own.")
    terms = [term for term in expanded if not offsets.intersection(term)]
    used = sorted({v for term in terms for v in term})
    position = {v: i for i, v in enumerate(used)}
    return Terms(
        variables=tuple(written[v] for v in used),
        terms=tuple(tuple(position[v] for v in term) for term in terms),
        offsets=tuple(written[v] for v in sorted(offsets) if (v,) in expanded),
        removed=tuple(node for v, node in enumerate(written) if v not in {*used, *offsets}),
    )


def _uncrossed(node: Node, crossed: bool = False) -> Node:
    """The right side with no 0 or 1 inside an interaction, where R and formulaic differ on them."""
    match node:
        case Constant(0 | 1) if crossed:
            raise FormulaError(
                f"A {deparse(node)} inside an interaction is ambiguous. Write it at the top level,"
                " as in 'y ~ 0 + x * A'; for A and its interactions, write 'A + A:x' or 'x * A'."
            )
        case Call("^", (base, power)):
            return Call("^", (_uncrossed(base, crossed=True), power))
        case Call("*", operands):
            return Call("*", tuple(_uncrossed(_without_one(x), crossed=True) for x in operands))
        case Call("+" | "-" | "(" | ":" | "/" | "%in%" as operator, operands):
            crossed = crossed or operator not in "+-("
            return Call(operator, tuple(_uncrossed(x, crossed) for x in operands))
    return node


def _without_one(operand: Node) -> Node:
    """In R, (1 + x) * A is x * A."""
    match operand:
        case Call("(", (Call("+", (Constant(1), first, *others)),)):
            return Call("(", (Call("+", (first, *others)) if others else first,))
    return operand


def _is_offset(node: Node) -> bool:
    return isinstance(node, Call) and node.function in ("offset", "stats::offset")


def _expanded(text: str) -> list[tuple[int, ...]]:
    try:
        terms = [
            tuple(sorted(int(f.expr[1:]) for f in term.factors if f.expr[0] == "v"))
            for term in Formula(text)
        ]
    except (FormulaicError, TypeError):  # the second, when an operand has no terms left
        raise FormulaError(
            "The terms cannot be expanded. Remove terms only at the top level, as in 'x * A - x'."
        ) from None
    return sorted(dict.fromkeys(terms), key=len)
