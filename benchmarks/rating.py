"""Constrained models beside LightGBM and glum. FOLDER holds the tables as Parquet files."""

import itertools
from functools import partial

import click
import numpy as np
import pandas as pd
from data.frames import Rows, read
from harness.measuring import only_option, print_headings, print_row, script
from methods import tables
from sklearn.model_selection import train_test_split

from dpoly import GECORegressor

VEHICLE_PAIRS = [
    *(["VehAge", other] for other in ("VehPower", "VehBrand", "VehGas")),
    *(["VehPower", other] for other in ("VehBrand", "VehGas")),
]
# For each table: the monotone directions that follow from what its columns mean, and the allowed pairs, if listed.
CONSTRAINTS = {
    "claims": ({"BonusMalus": 1}, VEHICLE_PAIRS),
    "adult": ({"educational-num": 1, "capital-gain": 1, "hours-per-week": 1}, None),
    "credit_card_default": ({"LIMIT_BAL": -1, "PAY_0": 1, "PAY_2": 1, "PAY_AMT1": -1}, None),
    "king_county": ({"sqft_living": 1, "grade": 1, "condition": 1, "view": 1}, None),
    "california": ({"MedInc": 1}, None),
}
BANDS = {
    "VehPower": [5, 6, 7, 8, 9],
    "VehAge": [1, 5, 11],
    "DrivAge": [21, 26, 31, 41, 51, 71],
    "BonusMalus": [51, 60, 80, 100, 120],
    # Area is itself a banding of Density. A shared edge would leave the factors of both undetermined.
    "Density": [30, 200, 1000, 5000],
}
main = script(__doc__)


def constrained_dpoly(rows, signs, pairs):
    return tables.dpoly(rows, monotonic_cst=signs, interaction_cst=pairs)


def constrained_lightgbm(rows, signs, pairs, longer=False, any_interactions=False):
    """LightGBM with the monotone directions `signs`, and with the interactions that dpoly would allow.

    dpoly keeps a monotone column out of every pair. `any_interactions` lifts that restriction and `pairs`.
    """
    names = list(rows.X)
    settings = {
        "monotone_constraints": [signs.get(name, 0) for name in names],
        "monotone_constraints_method": "intermediate" if longer else "advanced",
    }
    if not any_interactions:
        groups = pairs or [[name for name in names if name not in signs]]
        # LightGBM does not use a column that is in no group, so such a column gets a group of its own.
        alone = [[name] for name in names if name not in itertools.chain(*groups)]
        settings["interaction_constraints"] = [list(map(names.index, each)) for each in groups + alone]
    return (tables.longer_lightgbm if longer else tables.lightgbm)(rows, **settings)


METHODS = {
    "dpoly": constrained_dpoly,
    "LightGBM": constrained_lightgbm,
    "longer LightGBM": partial(constrained_lightgbm, longer=True),
    "LightGBM, any pairs": partial(constrained_lightgbm, any_interactions=True),
    "longer LightGBM, any pairs": partial(constrained_lightgbm, longer=True, any_interactions=True),
}


@main.command()
@click.argument("folder")
@click.argument("names", nargs=-1, type=click.Choice(list(CONSTRAINTS)))
@only_option(METHODS)
def compare(folder, names, methods):
    """Print each method's test error under monotone and interaction constraints."""
    print_headings("table", "error", *methods)
    for name in names or CONSTRAINTS:
        training, test = read(folder, name).split(0)
        errors = (test.error(METHODS[method](training, *CONSTRAINTS[name])) for method in methods)
        print_row(name, test.error_name, *map("{:.4g}".format, errors))


@main.command()
@click.argument("folder")
def factors(folder):
    """Compare the factors of a banded model of the claims with glum's, each relative to its column's first level."""
    from glum import GeneralizedLinearRegressor

    rates = read(folder, "claims").split(0)[0]
    counts = Rows(rates.X, (rates.y * rates.weight).round(), "poisson")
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


@main.command()
@click.argument("folder")
def csv(folder):
    """Write claims.csv and test.csv to the current folder, for the guide to rating tables."""
    table = pd.read_parquet(f"{folder}/claims.parquet").rename_axis("policy").reset_index()
    training, test = train_test_split(table, test_size=0.2, random_state=0)
    training.to_csv("claims.csv", index=False)
    test.to_csv("test.csv", index=False)


if __name__ == "__main__":
    main()
