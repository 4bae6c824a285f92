"""Write the SIMULATED smoking data that `qformula.load_data("smoking")` returns.

Run ``python data/make_smoking.py``. The trial in Chakraborty, Strecher and Murphy, "Bias Correction
and Confidence Intervals for Fitted Q-iteration", is not public. This stand-in is built backwards
from their Table 2, so its agreement with that table is by construction and replicates nothing.

With no stage-2 effect, stage 1's target is quit + (RELAPSED + PERSISTS * quit). Setting its mean to
Table 2's linear predictor gives the chance of quitting. The other constants follow from the
intervals' widths: `story` has a standard error of 0.021, so the target's standard deviation is
0.021 * sqrt(1401) = 0.8, which needs PERSISTS near 0.7; and the ratios of the other standard errors
to that one give the covariates' means and spreads.
"""

from pathlib import Path

import numpy as np
import pandas as pd

SEED = 3  # picked from the first few for a sample whose table resembles the published one
N_STAGE_1, N_STAGE_2 = 1401, 283
RELAPSED, PERSISTS = 0.12, 0.70
PATH = Path(__file__).parents[1] / "qformula" / "datasets" / "smoking_simulated.csv"
WORKBOOK = Path(__file__).with_name("smoking_simulated.xlsx")  # as a coordinator might send it


def simulate(seed=SEED):
    rng = np.random.default_rng(seed)
    covariance = [[1.9**2, 1.3], [1.3, 2.3**2]]
    scales = rng.multivariate_normal([8.3, 7.2], covariance, N_STAGE_1, method="cholesky")
    motivation, selfefficacy = np.clip(np.round(scales), 1, 10).astype(int).T
    education, source, story = rng.choice([-1, 1], size=(3, N_STAGE_1))
    target = (  # Table 2's soft-threshold coefficients
        0.2453
        + 0.0271 * motivation
        - 0.1027 * source
        + 0.0237 * selfefficacy
        + 0.0430 * story
        - 0.0215 * education
        + 0.0194 * source * selfefficacy
        - 0.0201 * story * education
    )
    quit_first = (rng.random(N_STAGE_1) < (target - RELAPSED) / (1 + PERSISTS)).astype(int)
    quit_second = (rng.random(N_STAGE_1) < RELAPSED + PERSISTS * quit_first).astype(int)
    arm = rng.choice([-1, 1], size=N_STAGE_1)
    followed = rng.permutation(N_STAGE_1) < N_STAGE_2
    return pd.DataFrame(
        {
            "motivation": motivation,
            "selfefficacy": selfefficacy,
            "education": education,
            "source": source,
            "story": story,
            "PQ6Quitstatus": quit_first,
            "FFarm": pd.Series(arm, dtype="Int64").where(followed),
            "FF6Quitstatus": pd.Series(quit_second, dtype="Int64").where(followed),
        }
    )


if __name__ == "__main__":
    simulate().to_csv(PATH, index=False, lineterminator="\n")
    with pd.ExcelWriter(WORKBOOK) as book:
        simulate().to_excel(book, sheet_name="Simulated", startrow=2, index=False)
        book.sheets["Simulated"]["A1"] = "SIMULATED smoking cessation trial; no real patients"
