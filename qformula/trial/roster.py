"""Who was counted where, and which columns are responsible."""

from collections.abc import Iterable
from dataclasses import dataclass

from qformula.arrays import Mask
from qformula.formula.table import Table
from qformula.formula.values import is_missing


@dataclass(frozen=True)
class Group:
    """People who share a fate at one stage."""

    count: int
    reason: str
    fate: str  # "fitted", "predicted", "passed", "imputed", "reweighted", "dropped" or "unneeded"
    columns: tuple[tuple[str, int], ...] = ()  # columns responsible, and how many lack each


def group(
    members: Mask, reason: str, fate: str, table: Table, columns: Iterable[str] = ()
) -> list[Group]:
    """A group and its missing columns, or nothing if it is empty."""
    if not members.any():
        return []
    lacking = {name: int((is_missing(table[name]) & members).sum()) for name in columns}
    responsible = tuple((name, count) for name, count in lacking.items() if count)
    return [Group(int(members.sum()), reason, fate, responsible)]


@dataclass(frozen=True)
class Roster:
    """Everyone at one stage: each branch's eligible people, and then the rest."""

    branches: tuple[tuple[Group, ...], ...]
    not_eligible: tuple[Group, ...]
    unknown: tuple[Group, ...]


def total(groups: Iterable[Group], *fates: str) -> int:
    """How many people have one of these fates, or any."""
    return sum(g.count for g in groups if not fates or g.fate in fates)
