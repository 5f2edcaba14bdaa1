"""Constrained models beside LightGBM under the same constraints, and banded ones beside glum.

python benchmarks/rating.py claims FOLDER      # BonusMalus increasing, and five pairs of the vehicle's columns
python benchmarks/rating.py tables FOLDER      # natural monotone constraints on public tables
python benchmarks/rating.py factors FOLDER     # the claims' factors against glum's
python benchmarks/rating.py csv FOLDER         # writes claims.csv and test.csv, which docs/rating.md reads
"""

import argparse
import itertools
import warnings

import numpy as np
import pandas as pd
from tables import Rows, default, lightgbm, read, score

from dpoly import GECORegressor

VEHICLE_PAIRS = [
    *(["VehAge", other] for other in ("VehPower", "VehBrand", "VehGas")),
    *(["VehPower", other] for other in ("VehBrand", "VehGas")),
]
# Each table's score, and the directions that follow from what its columns mean.
NATURAL = {
    "adult": ("AUC", {"educational-num": 1, "capital-gain": 1, "hours-per-week": 1}),
    "credit_card_default": ("AUC", {"LIMIT_BAL": -1, "PAY_0": 1, "PAY_2": 1, "PAY_AMT1": -1}),
    "king_county": ("R²", {"sqft_living": 1, "grade": 1, "condition": 1, "view": 1}),
    "california": ("R²", {"MedInc": 1}),
}
BANDS = {
    "VehPower": [5, 6, 7, 8, 9],
    "VehAge": [1, 5, 11],
    "DrivAge": [21, 26, 31, 41, 51, 71],
    "BonusMalus": [51, 60, 80, 100, 120],
    # Area is itself a banding of Density. A shared edge would leave the factors of both undetermined.
    "Density": [30, 200, 1000, 5000],
}


def constrained_lightgbm(rows, metric, signs, groups, longer):
    """With its defaults and its least restrictive method for monotone columns, or `longer` with early stopping.

    A column that is in none of `groups` gets a group of its own, or LightGBM would not use it.
    """
    names = list(rows.X)
    settings = {
        "monotone_constraints": [signs.get(name, 0) for name in names],
        "monotone_constraints_method": "intermediate" if longer else "advanced",
    }
    if groups is not None:
        alone = [[name] for name in names if name not in itertools.chain(*groups)]
        settings["interaction_constraints"] = [list(map(names.index, each)) for each in groups + alone]
    return lightgbm(rows, metric, longer, **settings)


def compare(name, rows, metric, signs, pairs=None):
    """dpoly keeps a monotone column out of all pairs. LightGBM is fitted with the same restriction, and without it."""
    training, test = rows.split(0)
    ours = default(metric).set_params(monotonic_cst=signs, interaction_cst=pairs)
    cells = [f"{score(ours.fit(training.X, training.y, training.weight), test, metric):.4f}"]
    for groups in (pairs or [[column for column in rows.X if column not in signs]], None):
        peers = (constrained_lightgbm(training, metric, signs, groups, longer) for longer in (False, True))
        cells.append(", ".join(f"{score(peer, test, metric):.4f}" for peer in peers))
    print(f"| {name} | {metric} | {' | '.join(cells)} |", flush=True)


HEADINGS = "| table | score | dpoly | LightGBM (default, longer) | the same, with any interactions |"


def claims(folder):
    print(HEADINGS)
    compare("claims", read(folder, "claims"), "deviance", {"BonusMalus": 1}, VEHICLE_PAIRS)


def tables(folder):
    print(HEADINGS)
    for name, (metric, signs) in NATURAL.items():
        compare(name, read(folder, name), metric, signs)


def factors(folder):
    """Each factor is taken relative to its column's first level, and the base is the prediction for those levels."""
    from glum import GeneralizedLinearRegressor

    rates = read(folder, "claims").split(0)[0]
    counts = Rows(rates.X, (rates.y * rates.weight).round(), None)
    levels = rates.X.assign(
        **{name: pd.Categorical(np.digitize(rates.X[name], edges)) for name, edges in BANDS.items()}
    )
    cases = {"rates with weights": (rates, None), "counts with an offset": (counts, np.log(rates.weight))}
    for case, (rows, offset) in cases.items():
        peer = GeneralizedLinearRegressor(family="poisson", alpha=0, drop_first=True, gradient_tol=1e-10)
        peer.fit(levels, rows.y, rows.weight, offset)
        ours = GECORegressor(loss="poisson", bands=BANDS, interaction_cst=[], alpha=1e-10)
        table = ours.fit(rows.X, rows.y, rows.weight, offset=offset).to_table()
        base, relative = table["term"][0], []
        for name, column in levels.items():
            own = table[(table["column"] == name) & table["kind"].isin(["band", "category"])]
            terms = (own if name in BANDS else own.set_index("level").loc[column.cat.categories])["term"]
            base, relative = base + terms.iloc[0], [*relative, *(terms.iloc[1:] - terms.iloc[0])]
        ratios = np.exp(np.array([base, *relative]) - [peer.intercept_, *peer.coef_])
        print(
            f"{case}: the base and {len(relative)} factors are within {np.abs(ratios - 1).max():.1e} of glum's"
        )


def csv(folder):
    from sklearn.model_selection import train_test_split

    table = pd.read_parquet(f"{folder}/tables/claims.parquet").rename_axis("policy").reset_index()
    for name, part in zip(
        ("claims", "test"), train_test_split(table, test_size=0.2, random_state=0), strict=True
    ):
        part.to_csv(f"{name}.csv", index=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=["claims", "tables", "factors", "csv"])
    parser.add_argument("folder")
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    globals()[given.command](given.folder)
