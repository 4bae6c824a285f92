"""Sizes past which input is refused. ``docs/limits.md`` lists them for users."""

FORMULA_CHARACTERS = 20_000
FORMULA_DEPTH = 50
TERM_PRODUCTS = 50_000
DESIGN_COLUMNS = 1_000
OPTIONS = 64
RESAMPLES = 1_000_000
INNER_RESAMPLES = 10_000_000  # n_boot times n_inner
SUBGROUPS = 200
