"""Share independent tasks among workers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from qformula.progress import progress, quiet

_Result = TypeVar("_Result")


def run_all(
    task: Callable[..., _Result], arguments: Iterable[Sequence[Any]], n_jobs: int | None, label: str
) -> list[_Result]:
    """Run tasks in order, on joblib's workers if `n_jobs` asks for them. `label` names the bar."""
    calls = list(arguments)
    if n_jobs in (None, 1):
        results: Iterable[_Result] = (_quietly(task, *args) for args in calls)
    else:
        from joblib import Parallel, delayed  # slow to import, and most fits are quicker than that

        parallel = Parallel(n_jobs=n_jobs, return_as="generator")
        results = parallel(delayed(_quietly)(task, *args) for args in calls)
    return list(progress(results, len(calls), label))


def _quietly(task: Callable[..., _Result], *args: Any) -> _Result:
    with quiet():
        return task(*args)
