"""Effects and explanations for each input column, checked against averages of the model's predictions over a
full grid.
"""

import itertools

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from helpers import dpoly, random_network, raw_table, refused
from hypothesis import given
from hypothesis import strategies as st

from dpoly import GECOClassifier, GECORegressor
from dpoly.columns.categorical import Categorical
from dpoly.columns.number import Number
from dpoly.models.curves import Curves, Input
from dpoly.models.effects import Decomposition
from dpoly.models.encoding import Encoding
from dpoly.models.polynomial import Polynomial
from dpoly.models.schema import Schema


@given(st.integers(0, 99), st.integers(1, 2), st.integers(0, 3), st.integers(0, 2))
def test_curves_and_surfaces_are_the_functional_anova(seed, outputs, squares, cubes):
    rng = np.random.default_rng(seed)
    schema = Schema.of((Number("a"), Categorical("b", categories=("u", "v")), Number("c")), None, {})
    curves = Curves((Input(1, np.array([0.0, 1, 5]), 1), Input(2, None, 2), Input(1, np.array([2.0, 3]), 0)))
    encoding = Encoding(schema, curves)
    levels = [[0], [1], [5], [np.nan]], [[0], [1], [np.nan]], [[2], [3], [np.nan]]
    grid = np.array([np.concatenate(each) for each in itertools.product(*levels)])
    p, q, r = (rng.dirichlet(np.ones(len(each))) for each in levels)
    center = np.einsum("i,j,k->ijk", p, q, r).ravel() @ encoding(grid)
    polynomial = Polynomial(center, random_network(rng, outputs, curves.width, squares, cubes), 0 * center)
    parts, raw = Decomposition(polynomial, encoding, None), polynomial.raw(encoding(grid))

    pair = np.einsum("ijko,k->ijo", raw.reshape(4, 3, 3, outputs), r)
    mean = np.einsum("ijo,i,j->o", pair, p, q)
    first, second = np.einsum("ijo,j->io", pair, q) - mean, np.einsum("ijo,i->jo", pair, p) - mean
    surface = pair - first[:, None] - second - mean
    for found, expected in (parts.baseline, mean), (parts.curve(0), first), (parts.curve(1), second):
        np.testing.assert_allclose(found, expected, atol=1e-10)
    np.testing.assert_allclose(parts.surface(0, 1), surface.transpose(2, 0, 1), atol=1e-10)
    strengths = {(i, j): size for i, j, size in parts.strongest_pairs(3)}
    assert strengths.get((0, 1), 0) == pytest.approx(np.sqrt(np.einsum("ijo,i,j->", surface**2, p, q)))
    np.testing.assert_allclose(parts.explain(grid).sum(axis=1), raw, atol=1e-10)
    if not cubes:
        halves = (parts.surface(0, 1)[:, 0, 0] + parts.surface(0, 2)[:, 0, 0]) / 2
        np.testing.assert_allclose(parts.explain(grid)[0, 0], first[0] + halves, atol=1e-10)


def test_effects_show_the_planted_step_gap_weekend_and_pair():
    effects = GECORegressor(6, curves=True, alpha=0.003).fit(*raw_table(3000)).effects(2)
    load, weekday = effects.curves["load"], effects.curves["when.weekday"]["effect"]
    assert next(iter(effects.curves)) == "load" and next(iter(effects.pairs)) == ("load", "site")
    assert load["effect"][load.index > 1.3].mean() - load["effect"][load.index < 0.8].mean() == pytest.approx(
        2.67, abs=0.2
    )
    assert load["effect"].iloc[-1] > 4 and np.isnan(load.index[-1])
    assert weekday[5] - weekday[4] == pytest.approx(1.5, abs=0.25)
    assert effects.curves["when.trend"].index[0].year == 2023
    np.testing.assert_allclose(
        load["share"].to_numpy() @ effects.pairs["load", "site"].to_numpy(), 0, atol=1e-9
    )


@pytest.mark.parametrize("option", ["curves", "impute"])
@pytest.mark.parametrize("classes", [2, 3])
def test_explanations_have_names_and_sum_to_the_raw_prediction(tmp_path, option, classes):
    table, y = raw_table(400)
    table = table.rename(columns={"new": "baseline"}).set_index(table.index + 100)
    model = GECOClassifier(5, depth=3, alpha=0.003, max_iter=10, **{option: True}).fit(
        table, pd.qcut(y, classes, labels=False)
    )
    parts, names = model.explain(table), [*table, "baseline_"]
    assert parts.index.equals(table.index) and list(parts if classes == 2 else parts[2]) == names
    sums = parts.sum(axis=1) if classes == 2 else np.column_stack([parts[k].sum(axis=1) for k in range(3)])
    np.testing.assert_allclose(sums, model.decision_function(table), atol=1e-10)
    np.testing.assert_allclose(
        model.explain(dd.from_pandas(table, npartitions=2)).compute(), parts, atol=1e-10
    )
    assert len(model.effects(3).pairs) == 3

    model.save(tmp_path / "m")
    table.assign(key=table.index).to_csv(file := tmp_path / "t.csv", index=False)
    dpoly("explain", tmp_path / "m", file, "-o", tmp_path / "e.csv", "--id", "key")
    written = pd.read_csv(tmp_path / "e.csv", index_col="key")
    assert list(written)[: len(names)] == (names if classes == 2 else [f"0:{name}" for name in names])
    np.testing.assert_allclose(written, parts, atol=1e-10)
    if classes == 2:
        assert "'level' of its own" in refused(
            "explain", tmp_path / "m", file, "-o", tmp_path / "f.csv", "--id", "level"
        )
