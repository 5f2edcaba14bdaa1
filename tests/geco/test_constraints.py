"""Constraints (monotone columns, allowed pairs of columns, and bands) hold for any input, and fits under them
are optimal.
"""

import functools
import itertools
import pickle
import shlex

import dask.dataframe as dd
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import scipy.sparse
from helpers import dpoly, refused
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import lsq_linear
from sklearn.base import clone
from sklearn.linear_model import GammaRegressor, LogisticRegression, PoissonRegressor

from dpoly import DpolyError, GECOClassifier, GECORegressor, load
from dpoly.jobs.checkpoint import Checkpoints

pytestmark = pytest.mark.filterwarnings("ignore:Values (that training|lie far)")


def table(rows, seed=0):
    """Returns a table and a target that violates every constraint.

    The target rises and falls in both monotone columns, and has interactions between pairs that are not
    allowed.
    """
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.uniform(-1, 1, (rows, 5)), columns=["up", "down", "a", "b", "c"])
    X["site"] = rng.choice(["north", "south", "east"], rows)
    raw = X["up"] + np.sin(5 * X["up"]) / 2 - X["down"] + np.cos(6 * X["down"]) / 2 + X["up"] * X["a"] / 2
    raw += 2 * X["a"] * X["b"] + X["b"] * (X["site"] == "east") + (X["a"] + X["b"]) * X["c"] / 2
    return X.mask(rng.random(X.shape) < 0.03), raw.to_numpy() + 0.2 * rng.standard_normal(rows)


X, RAW = table(700)
PAIRS = [["a", "b"], ["b", "site"]]
CONSTRAINTS = {
    "monotonic_cst": {"up": 1, "down": -1},
    "interaction_cst": PAIRS,
    "bands": {"down": [-0.5, 0, 0.7]},
}
QUICK = {"alpha": 2e-3, "n_neurons": 6, **CONSTRAINTS}
CASES = {
    "searched": (GECORegressor(**CONSTRAINTS), RAW),
    "any other pair": (GECORegressor(**QUICK | {"interaction_cst": None}), RAW),
    "logistic": (GECOClassifier(**QUICK), RAW > 0),
    "squared_hinge": (GECOClassifier(loss="squared_hinge", **QUICK), RAW > 0),
    "poisson": (GECORegressor(loss="poisson", **QUICK), np.random.default_rng(0).poisson(np.exp(RAW / 2))),
    **{loss: (GECORegressor(loss=loss, **QUICK), np.exp(RAW / 2)) for loss in ("gamma", "tweedie")},
    **{loss: (GECORegressor(loss=loss, **QUICK), RAW) for loss in ("huber", "quantile")},
}


@functools.cache
def fitted(case):
    return CASES[case][0].fit(X, CASES[case][1])


def raw_of(model, frame):
    """The model's predictions on the scale of its link function, on which the effects of columns add up."""
    if isinstance(model, GECOClassifier):
        return model.decision_function(frame)
    return (
        np.log(model.predict(frame))
        if model.loss in ("poisson", "gamma", "tweedie")
        else model.predict(frame)
    )


def any_rows(rng, rows):
    """Random rows with values inside and far outside the training range, missing values and unseen categories."""
    frame = table(rows, rng.integers(2**32))[0]
    frame.iloc[:, :5] *= rng.choice([1, 1, 1, 1.2, 1e9], (rows, 5))
    return frame.assign(site=frame["site"].mask(rng.random(rows) < 0.1, "west")).mask(
        rng.random((rows, 6)) < 0.1
    )


def assert_constrained(model, seed=0, rows=60):
    """Asserts that the model is monotone where it must be, and has interactions only between allowed pairs.

    To measure the interaction of columns a and b, it swaps in another row's value of a, of b, and of both:
    f(both) − f(a) − f(b) + f(neither) is 0 unless the two interact.
    """
    rng, signs = np.random.default_rng(seed), CONSTRAINTS["monotonic_cst"]
    first, second = any_rows(rng, rows), any_rows(rng, rows)
    swaps = [(), *itertools.combinations(X, 1), *itertools.combinations(X, 2)]
    mixed = pd.concat([first.assign(**second[list(names)]) for names in swaps])
    raw = dict(zip(swaps, raw_of(model, mixed).reshape(len(swaps), rows), strict=True))
    for name, sign in signs.items():
        assert np.nanmin(sign * np.sign(second[name] - first[name]) * (raw[name,] - raw[()])) > -1e-12
        grid = first.iloc[[0] * 600].assign(**{name: np.linspace(-1.2, 1.2, 600)})
        steps = sign * np.diff(raw_of(model, grid))
        assert steps.min() > -1e-12 and steps.sum() > 0.2
    for a, b in itertools.combinations(X, 2):
        effect = np.abs(raw[a, b] - raw[a,] - raw[b,] + raw[()]).max()
        is_allowed = [a, b] in PAIRS if model.interaction_cst else not {a, b} & signs.keys()
        assert effect > 0.2 if (a, b) == ("a", "b") else is_allowed or effect < 1e-12


@pytest.mark.parametrize("case", CASES)
@settings(max_examples=3)
@given(seed=st.integers(0, 2**32))
def test_no_input_breaks_a_constraint(case, seed):
    assert_constrained(fitted(case), seed)


def test_constraints_cost_little_of_what_they_leave_to_explain():
    new, truth = table(2000, 1)
    known = new.notna().all(axis=1)
    model = fitted("searched")
    assert model.score(new[known], truth[known]) > 0.75
    assert (model.layers_, model.curves_) == (0, True)
    assert {
        pair for pair, surface in model.effects().pairs.items() if surface.abs().max().max() > 1e-9
    } == set(map(tuple, PAIRS))
    np.testing.assert_allclose(model.explain(new).sum(axis=1), model.predict(new), atol=1e-9)


def test_a_monotone_fit_is_that_of_bounded_least_squares():
    known, edges = X[["up", "a"]].fillna(0).assign(a=lambda x: x["a"] + x["up"]), np.linspace(-0.8, 0.8, 9)
    options = {"monotonic_cst": [1, 0], "bands": {"up": edges, 1: edges}, "linear_alpha": 1e-10}
    model = GECORegressor(**options).fit(known, RAW)
    steps = np.column_stack([np.ones(len(X)), *(known[name] >= edge for name in known for edge in edges)])
    best = lsq_linear(steps, RAW, ([-np.inf] + [0] * 9 + [-np.inf] * 9, np.inf))
    assert best.active_mask.sum() < 0
    np.testing.assert_allclose(model.predict(known), steps @ best.x, atol=5e-3)


@pytest.mark.parametrize(
    ("loss", "has_offset"), [("poisson", False), ("poisson", True), ("gamma", True), ("logistic", False)]
)
def test_banded_factors_are_those_of_a_glm(loss, has_offset):
    """scikit-learn's models take no offset, so they get an equivalent problem.

    A count with a log-exposure offset becomes a rate weighted by the exposure. An amount becomes its ratio to
    the exposure.
    """
    rng, bands = np.random.default_rng(0), dict.fromkeys(["up", "down", "a", "b", "c"], [-0.6, 0, 0.3])
    known, exposure = X.dropna(), rng.uniform(0.2, 3, len(X.dropna())) ** has_offset
    y = CASES[loss][1][known.index] * (1 if loss == "logistic" else exposure)
    model = GECOClassifier() if loss == "logistic" else GECORegressor(loss=loss)
    model.set_params(bands=bands, interaction_cst=[], alpha=1e-10)
    found = model.fit(known, y, offset=np.log(exposure) if has_offset else None).to_table()
    levels = known.assign(
        **{name: np.digitize(known[name], edges).astype(str) for name, edges in bands.items()}
    )
    exact = {"solver": "newton-cholesky", "tol": 1e-10}
    peer = {
        "poisson": PoissonRegressor(alpha=0, **exact),
        "gamma": GammaRegressor(alpha=0, **exact),
        "logistic": LogisticRegression(C=1e12, **exact),
    }[loss].fit(
        pd.get_dummies(levels, drop_first=True), y / exposure, exposure if loss == "poisson" else None
    )
    columns = found[found["kind"].isin(["band", "category"])].groupby("column", sort=False)["factor"]
    relative = np.concatenate([each.iloc[1:] / each.iloc[0] for _, each in columns])
    np.testing.assert_allclose(relative, np.exp(peer.coef_).ravel(), 1e-4)
    np.testing.assert_allclose(found["factor"][0] * columns.first().prod(), np.exp(peer.intercept_), 1e-4)


def test_constraints_survive_files_pickles_and_onnx(tmp_path):
    model, new = fitted("poisson"), any_rows(np.random.default_rng(0), 200)
    # A value on a band's edge, here 0.7, belongs to the band above, even after rounding to float32.
    new.loc[:4, "down"] = [0.7, float(np.float32(0.7)), 0.9, 0.7 - 1e-9, 0.5]
    same = model.predict(new.iloc[[0] * 5].assign(down=new["down"][:5].to_numpy()))
    np.testing.assert_allclose(same, same[[0, 0, 0, 4, 4]], 1e-12)
    assert abs(same[0] - same[4]) > 1e-6
    model.save(tmp_path / "model")
    for copy in (load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert {name: clone(copy).get_params()[name] for name in CONSTRAINTS} == CONSTRAINTS
        pd.testing.assert_frame_equal(copy.to_table(), model.to_table())
    model.to_onnx(tmp_path / "model.onnx")
    feed = {name: new[[name]].to_numpy() for name in new} | {
        "site": new[["site"]].fillna("").to_numpy(object)
    }
    served = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)[0]
    np.testing.assert_allclose(served, model.predict(new), 1e-9)


def test_arrays_take_columns_by_position():
    numbers = X.iloc[:, :4].fillna(0).to_numpy()
    options = {"monotonic_cst": np.array([1, -1, 0, 0]), "interaction_cst": [{2, 3}], "bands": {1: (0, 0.5)}}
    dense, sparse = (
        GECORegressor(4, alpha=2e-3, **options).fit(each, RAW, offset=numbers[:, 0] / 10)
        for each in (numbers, scipy.sparse.csr_array(numbers))
    )
    assert dense.model_.parameters["monotonic_cst"] == [["x0", 1], ["x1", -1]]
    np.testing.assert_allclose(sparse.predict(numbers, offset=0), dense.predict(numbers, offset=0), atol=1e-6)


def test_a_far_value_stays_a_number_in_a_monotone_column():
    frame = X.assign(up=X["up"].mask(np.arange(len(X)) < 20, -999))
    with pytest.warns(UserWarning, match="-999 of 'up'.*counts as a number"):
        model = clone(CASES["huber"][0]).fit(frame, RAW + 5 * (frame["up"] == -999))
    assert (np.diff(model.predict(frame.iloc[[0] * 4].assign(up=[-1000, -999, -998, 1]))) > -1e-12).all()


def test_a_band_without_rows_is_named_and_follows_its_neighbour():
    with pytest.warns(UserWarning, match="'up' have no training rows, or next to none: '5 and over'"):
        model = GECORegressor(bands={"up": [0, 5]}, interaction_cst=[], alpha=1e-3).fit(X[["up"]], RAW)
    low, high, empty = model.predict(pd.DataFrame({"up": [-1, 1, 9]}))
    assert high > low + 0.5 and empty == pytest.approx(high, abs=0.02)


def test_a_warm_start_keeps_or_adds_constraints():
    new, y = table(400, 2)
    assert_constrained(pickle.loads(pickle.dumps(fitted("huber"))).set_params(warm_start=True).fit(new, y))
    free = GECORegressor(6, curves=True, alpha=2e-3, warm_start=True).fit(X, RAW)
    assert_constrained(free.set_params(**CONSTRAINTS).fit(new, y))


def test_a_cluster_fits_the_same_model(client, no_driver_copy):
    lazy, model = dd.from_pandas(X.assign(y=RAW, o=RAW / 5), 3), GECOClassifier(max_iter=8, **QUICK)
    there = clone(model).fit(lazy[list(X)], lazy["y"] > 0, offset=lazy["o"])
    here = model.fit(X, RAW > 0, offset=RAW / 5)
    found = there.predict_proba(lazy[list(X)], offset=lazy["o"]).compute()
    np.testing.assert_allclose(found, here.predict_proba(X, offset=RAW / 5), atol=1e-4)


def test_stochastic_descent_keeps_constraints_and_an_offset(monkeypatch):
    for name, value in {
        "ROUND_WORK": 1e6,
        "SAMPLE_ROWS": 6000,
        "STEP_WORK": 3e4,
        "SWEEP_FACTOR": 170,
    }.items():
        monkeypatch.setattr(f"dpoly.geco.plan.{name}", value)
    frame, y = table(30_000)
    frame, known = frame.round(1), np.random.default_rng(1).normal(0, 3, len(y))
    swept, exact = (
        GECORegressor(**QUICK | {"alpha": 2e-4}, tol=tol).fit(frame, y + known, offset=known)
        for tol in ("auto", 1e-4)
    )
    assert swept.shares_ == 2 and swept.n_iter_ < exact.n_iter_
    assert swept.score(frame, y, offset=0) > exact.score(frame, y, offset=0) - 0.01 > 0.7
    swept.model_ = swept.model_.with_offset_from(None)
    assert_constrained(swept)


FLAGS = shlex.split("--increasing up --decreasing down --pair a b --pair b site --bands down=-0.5,0,0.7")


def test_the_command_resumes_from_a_checkpoint_under_the_same_constraints(tmp_path, monkeypatch):
    X.assign(y=RAW, known=RAW / 9).to_csv(data := tmp_path / "data.csv", index=False)
    common = (
        "train",
        data,
        "--target",
        "y",
        "--offset",
        "known",
        "--neurons",
        6,
        "--alpha",
        2e-3,
        "--no-score",
    )
    command, offer = (*common, *FLAGS, "--checkpoint", tmp_path / "saved"), Checkpoints.offer

    def interrupted(self, data, state, *more):
        offer(self, data, state, *more)
        if state.step == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "offer", interrupted)
        refused(*command, "-o", tmp_path / "cut")
    early = load(tmp_path / "saved")
    assert dpoly(*command, "-o", tmp_path / "resumed")["resumed_at_step"] == 2
    for model in (early, load(tmp_path / "resumed")):
        model.model_ = model.model_.with_offset_from(None)
        assert_constrained(model)
    other = refused(
        *common, "--no-pairs", "--neurons", 0, "--checkpoint", tmp_path / "saved", "-o", tmp_path / "m"
    )
    assert "other settings" in other


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monotonic_cst": {"upp": 1}}, "monotone column 'upp' is not among"),
        ({"monotonic_cst": {"upp": 0}}, "monotone column 'upp' is not among"),
        ({"monotonic_cst": {"site": 1}}, "'site' is read as 3 categories"),
        ({"monotonic_cst": {"up": 2}}, r"\['up'\] must be 1"),
        ({"monotonic_cst": [1, 0]}, "2 entries, and there are 6 columns"),
        ({"monotonic_cst": {"up": 1, 0: -1}}, "named twice"),
        ({"monotonic_cst": {"a": 1}, "interaction_cst": PAIRS}, "'a' is monotone, and is also in the pair"),
        ({"interaction_cst": [["a", "z"]]}, "paired column 'z' is not among"),
        ({"interaction_cst": [["a", "a"]]}, "names one column twice"),
        ({"interaction_cst": ["a", "b"]}, "list of pairs"),
        ({"interaction_cst": [], "n_neurons": 5}, "no neurons"),
        ({"bands": {"a": [40, 25]}}, "'a' must rise, and 25 comes after 40"),
        ({"bands": {"a": [0, np.inf]}}, "'a' must be a list of one or more finite"),
        ({"bands": {"site": [1]}}, "banded column 'site' is read as"),
        ({"bands": {"a": [0]}, "layers": 2}, "layers=2"),
        ({"interaction_cst": [], "curves": False}, "curves=False"),
        ({"interaction_cst": PAIRS, "solver": "greedy"}, "solver='greedy'"),
        ({"bands": {"a": [0]}, "loss": "quantile", "quantile": [0.1, 0.9]}, "2 outputs"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(DpolyError, match=message):
        GECORegressor(**options).fit(X[:60], RAW[:60])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--increasing a --decreasing a", "'a' is given as both"),
        ("--pair a b --no-pairs", "not both"),
        ("--bands a=1;2", "COLUMN=EDGE"),
        ("--bands a=1 --bands a=2", "once"),
        ("--no-pairs --layers 2", "layers=2"),
    ],
)
def test_a_mistake_in_the_flags_is_named(flags, message):
    assert message in refused("train", "data.csv", "-o", "model", *flags.split())


@pytest.mark.parametrize("loss", ["poisson", "squared", "logistic"])
def test_a_constrained_model_is_balanced(loss):
    weight, options = np.linspace(0.1, 3, len(RAW)), {"monotonic_cst": {"up": 1}, "loss": loss}
    if loss == "logistic":
        y = RAW > 1
        expected = GECOClassifier(**options).fit(X, y, weight).predict_proba(X)[:, 1]
    else:
        y = np.random.default_rng(0).poisson(np.exp(RAW / 2)) if loss == "poisson" else RAW - 9
        expected = GECORegressor(**options).fit(X, y, weight).predict(X)
    assert weight @ expected == pytest.approx(weight @ y, 1e-5)


@pytest.mark.filterwarnings("error:The data goes against")
def test_a_reversed_direction_is_named_and_earns_no_score():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"debt": rng.normal(size=3000)})
    status = np.where(rows["debt"] + rng.normal(size=3000) > 1, "bad", "good")
    assert GECOClassifier(monotonic_cst={"debt": -1}).fit(rows, status).validation_["auc"] > 0.8
    with pytest.warns(UserWarning, match="given for 'debt'.* the class 'good'"):
        model = GECOClassifier(monotonic_cst={"debt": 1}, alpha=1e-3).fit(
            rows, status, X_val=rows, y_val=status
        )
    assert model.validation_["auc"] < 0.52
