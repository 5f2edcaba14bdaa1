"""Training product layers: their gradient, when they are kept, and that interrupted fits resume to the same model."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import dpoly, loaded, refused, source_of

from dpoly import DpolyError, GECOClassifier, GECORegressor, load
from dpoly.blocks.block import Rows, cells_of
from dpoly.blocks.lanes import padded
from dpoly.engine.local import LocalBackend
from dpoly.geco.loop import constant_state
from dpoly.geco.settings import Settings
from dpoly.jobs.checkpoint import Checkpoints
from dpoly.jobs.fit import fit
from dpoly.layers import plan
from dpoly.layers.basis import curve_basis, plain_basis
from dpoly.layers.guide import guide
from dpoly.layers.mixing import ValidationRows, mix
from dpoly.layers.rows import NodeRows
from dpoly.layers.trainee import TrainableStack
from dpoly.losses import make_loss
from dpoly.models.model import load_model
from dpoly.models.polynomial import Polynomial

pytestmark = pytest.mark.usefixtures("automatic_layers")
# Most tests here concern only the layers, so the shallow network is fitted once, with a fixed alpha.
QUICK = {"n_neurons": 2, "alpha": 0.03, "curves": True, "layers": 4}


def triple_product(rows, seed=0, noise=0.05):
    """Returns five features, and a target that is the product of the first three. No single feature or pair
    predicts it.
    """
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (rows, 5))
    return X, 5 * X[:, :3].prod(axis=1) + noise * rng.standard_normal(rows)


X, Y = triple_product(2000)
NEW, TRUTH = triple_product(1000, seed=1, noise=0)


def error(predictions):
    """The root mean squared error on the noise-free test rows, relative to their targets' standard deviation."""
    return np.sqrt(np.mean((predictions - TRUTH) ** 2)) / TRUTH.std()


@pytest.fixture
def quick_layers(monkeypatch):
    """Makes product layers quick to train: they are narrow, take few steps and use one validation fold."""
    monkeypatch.setattr(plan, "SHARP", replace(plan.SHARP, width=24, steps=400, guidance=0, line=2.0))
    monkeypatch.setattr(plan, "SMOOTH", replace(plan.SMOOTH, width=8, steps=30))
    monkeypatch.setattr(plan, "SMALL_FOLDS", 1)


@pytest.mark.parametrize("features", ["curves", "dense", "sparse"])
@pytest.mark.parametrize(
    ("task", "loss", "outputs"),
    [
        ("regress", "squared", 2),
        ("regress", "poisson", 1),
        ("classify", "logistic", 3),
        ("multilabel", "logistic", 2),
    ],
)
def test_the_gradient_is_that_of_the_saved_stack_by_finite_differences(features, task, loss, outputs):
    rng = np.random.default_rng(0)
    values = np.column_stack([rng.normal(50, 3, 200), rng.integers(2, size=200), rng.exponential(size=200)])
    if features == "curves":
        values[::7, 0], values[:150, 2] = np.nan, np.nan
    if features == "sparse":
        values = scipy.sparse.hstack(
            [values, scipy.sparse.random_array((200, 2100), density=0.002, rng=0)], "csr"
        )
    y = rng.integers(3, size=200) if task == "classify" else rng.integers(2, size=(200, outputs)).squeeze()
    with loaded(values, y, task=task, loss=loss, curves=features == "curves") as data:
        problem, encoding = data.problem, data.prepared.coding.encoding
        network = problem.to_x(constant_state(problem).chosen.network)
        recipe, center = replace(plan.SMOOTH, width=4), problem.whitening.mean
        told = guide(Polynomial(center, network, data.deviation), encoding.curves, recipe)
        if encoding.curves:
            basis = curve_basis(encoding.curves, problem.summary.mean, told, recipe)
        else:
            basis = plain_basis(problem.summary, data.deviation, told, recipe)
        rows = NodeRows.of(block := problem.engine.fetch(Rows(), problem.summary.layout), basis)
    assert basis.dense == (features == "dense")
    trainee = TrainableStack(basis, recipe, 3, problem.loss, rng.normal(size=outputs), 0.01, 0.1)
    weights, weight = trainee.first_weights(rng), rng.random(200, np.float32) / 100
    trainee.parts(weights).outputs[:] = rng.normal(0, 0.2, (4, outputs))
    trainee.parts(weights).nodes[:, 4:] = rng.normal(0, 0.2, (len(basis), outputs))
    masks = padded(200, 4)
    masks[:, :3] = 1

    def objective(weights):
        stack, parts = trainee.stack(weights, center, rows.y, rows.y), trainee.parts(weights)
        features = block.all_features()
        raw = stack.unlimited(features @ stack.layer.T - stack.layer @ center).T
        each = problem.loss.evaluate(raw + trainee.constant[:, None], rows.y)[0] + 0.05 * np.sum(
            raw**2, axis=0
        )
        squares = [np.sum(part.astype(float) ** 2) for part in (parts.nodes, parts.gains)]
        return each @ weight + 0.005 * np.dot([recipe.ridge, recipe.gain_ridge], squares)

    gradient, batch = np.empty_like(weights), rows.X if basis.dense else cells_of(rows.X, False)
    trainee.gradient(
        trainee.parts(weights),
        batch,
        [(rows.y, weight)],
        (masks, np.zeros(3, int)),
        trainee.scratch(200),
        trainee.parts(gradient),
    )
    for i, name in enumerate(trainee.parts(weights)._fields):
        step = np.zeros_like(weights)
        part = trainee.parts(step)[i]
        part[:] = 1e-3 * rng.normal(size=part.shape)
        if name in ("nodes", "bias", "factors"):
            # The last entry of the hidden vector is a constant, so its weights are not perturbed.
            part[..., 3] = 0
        difference = (objective(weights + step) - objective(weights - step)) / 2
        assert gradient @ step == pytest.approx(difference, rel=0.01, abs=1e-7), name


def test_layers_are_kept_by_default_where_columns_act_together():
    deep, shallow = (GECORegressor(random_state=0, **own).fit(X, Y) for own in ({}, {"layers": 0}))
    assert (deep.layers_, shallow.layers_) == (4, 0)
    assert error(deep.predict(NEW)) < 0.1 < 0.9 < error(shallow.predict(NEW))
    assert deep.validation_["r2"] == pytest.approx(deep.score(*triple_product(1000, seed=2)), abs=0.02)
    assert "layers" in {record["phase"] for record in deep.history_}
    assert deep.history_[-1]["step"] == deep.n_iter_


def test_layers_that_do_not_gain_leave_the_model_as_it_is_without_them(quick_layers):
    y = X[:, 0] * X[:, 1] + np.random.default_rng(0).normal(0, 0.01, len(X))
    tried, without = (GECORegressor(random_state=0, layers=layers).fit(X, y) for layers in ("auto", 0))
    assert (tried.layers_, tried.curves_) == (0, False)
    np.testing.assert_array_equal(tried.predict(NEW), without.predict(NEW))
    assert GECORegressor(**QUICK).fit(X, y).layers_ == 4


def test_what_was_chosen_repeats_the_fit(quick_layers):
    chosen = GECORegressor(random_state=3).fit(X, Y)
    again = GECORegressor(random_state=3, layers=chosen.layers_, curves=chosen.curves_).fit(X, Y)
    assert chosen.layers_ == 4
    np.testing.assert_array_equal(again.predict(NEW), chosen.predict(NEW))


@pytest.mark.parametrize("given", [{"depth": 2}, {"solver": "refined"}, {"alpha": 0.1}, {"n_neurons": 0}])
def test_a_network_that_was_asked_for_gets_no_layers(given):
    model = GECORegressor(**given).fit(X[:500], Y[:500])
    assert model.layers_ == 0
    assert "layers" not in {record["phase"] for record in model.history_}


def test_layers_that_cannot_be_trained_are_refused():
    for options, rows, message in (
        ({"certify": True}, 500, "no duality gap"),
        ({"device": "cuda"}, 500, "processors only"),
        ({"layers": 9}, 500, "layers must be"),
        ({}, 5, "need validation rows"),
    ):
        with pytest.raises(DpolyError, match=message):
            GECORegressor(**{"layers": 2, **options}).fit(X[:rows], Y[:rows])


@pytest.mark.parametrize(
    ("estimator", "target", "least"),
    [
        (GECORegressor(loss="huber"), lambda y: y, 0.8),
        (GECORegressor(loss="tweedie"), lambda y: np.exp(y / 3), 0.7),
        (GECORegressor(), lambda y: np.column_stack([1e6 + y, -1e-3 * y]), 0.8),
        (GECOClassifier(), lambda y: np.digitize(y, [-0.3, 0.3]), 0.75),
        (GECOClassifier(loss="squared_hinge"), lambda y: y > 0, 0.62),
        (GECOClassifier(), lambda y: np.column_stack([y > 0.3, y < -0.3]).astype(int), 0.75),
    ],
)
def test_layers_serve_every_loss_and_several_outputs(quick_layers, estimator, target, least):
    model = estimator.set_params(**QUICK, random_state=0).fit(X, target(Y))
    assert model.score(NEW, target(TRUTH)) > least


def test_rows_count_by_their_weights(quick_layers):
    weight = np.tile([1, 1e-3], len(X) // 2)
    model = GECORegressor(**QUICK, random_state=0).fit(X, np.where(weight == 1, Y, -Y), weight)
    assert error(model.predict(NEW)) < 0.5


def test_layers_learn_from_many_categories_and_from_dense_features(quick_layers, monkeypatch):
    rng = np.random.default_rng(0)
    shop, signs = rng.integers(150, size=6000), rng.choice([-1, 1], (6000, 2))
    frame = pd.DataFrame({"shop": pd.Categorical(shop.astype(str)), "a": signs[:, 0], "b": signs[:, 1]})
    y = (shop % 2) * signs.prod(axis=1)
    assert GECORegressor(**QUICK).fit(frame[:5000], y[:5000]).score(frame[5000:], y[5000:]) > 0.8

    monkeypatch.setattr(plan, "WIDE", replace(plan.WIDE, width=32, steps=600))
    mixing = rng.normal(size=(5, 140))
    for dtype in "float32", "int8":
        model = GECORegressor(**QUICK | {"curves": False}, dtype=dtype, random_state=0).fit(X @ mixing, Y)
        assert error(model.predict(NEW @ mixing)) < 0.5


def test_a_validation_set_chooses_the_layers_and_is_not_trained_on(quick_layers):
    model = GECORegressor(**QUICK, random_state=0).fit(X, Y, X_val=NEW, y_val=TRUTH)
    assert model.validation_["method"].startswith("The saved model, on validation rows")
    assert model.validation_["r2"] == pytest.approx(model.score(NEW, TRUTH), abs=1e-5)


def test_a_warm_start_keeps_layers_and_adds_none(quick_layers):
    deep = GECORegressor(random_state=0, warm_start=True).fit(X[:1500], Y[:1500])
    assert deep.set_params(n_neurons=50).fit(X, Y).layers_ == 4
    assert error(deep.predict(NEW)) < 0.4
    assert error(deep.set_params(max_seconds=1e-3).fit(X[500:], Y[500:]).predict(NEW)) < 0.4
    shallow = GECORegressor(warm_start=True, layers=0).fit(X[:1500], Y[:1500])
    assert shallow.set_params(layers="auto").fit(X, Y).layers_ == 0


@pytest.mark.filterwarnings("ignore:.*outside the training range")
@pytest.mark.parametrize("curves", [True, False])
def test_far_rows_and_unseen_mixes_get_no_wild_prediction(quick_layers, curves):
    rng = np.random.default_rng(0)
    alike = rng.normal(size=(2000, 1)) + 0.05 * rng.normal(size=(2000, 6))
    y = np.sin(3 * alike[:, 0]) * alike[:, 1]
    model = GECORegressor(**QUICK | {"curves": curves, "layers": 6}, random_state=0).fit(alike, y)
    for rows in rng.permuted(alike, axis=0), 1e9 * rng.normal(size=(500, 6)):
        shallow = model.model_.function.shallow.raw(model.model_.encoding(rows))[:, 0]
        assert np.abs(model.predict(rows) - (0 if curves else shallow)).max() < 3 * np.abs(y).max()


def test_the_mix_keeps_what_gains_and_no_lucky_copy():
    rng = np.random.default_rng(0)
    first, second, noise = rng.normal(size=(3, 1, 3000))
    outputs, loss = np.array([first, second, rng.normal(size=(1, 3000))]), make_loss("regress", "squared", {})
    held = ValidationRows(outputs, 0.9 * first + 0.4 * second + 0.3 * noise, np.ones(3000), np.zeros(1), loss)
    np.testing.assert_allclose(mix(held, optional=True).weights, [0.9, 0.4, 0], atol=0.02)
    useless = replace(held, outputs=first + 0.01 * outputs, y=0.8 * first + noise)
    assert mix(useless, optional=True).weights.tolist() == [1, 0, 0]
    few = replace(held, weight=np.where(np.arange(3000) < 20, 1, 1e-4))
    assert mix(few, optional=True).weights.tolist() == [1, 0, 0]
    spike = np.where(np.arange(3000) < 4, 300.0, 0)
    tail = replace(held, outputs=np.array([first, first + spike, 0 * first]), y=first + spike + noise)
    assert mix(tail, optional=True).weights.tolist() == [1, 0, 0]
    assert mix(useless, optional=False).weights[1:].any()


@pytest.mark.parametrize("curves", ["auto", False])
def test_a_fit_that_is_cut_off_in_its_layers_resumes_to_the_same_model(
    quick_layers, tmp_path, monkeypatch, curves
):
    monkeypatch.setattr(plan, "SMALL_FOLDS", 2)
    settings, source = Settings(curves=curves), source_of(X, Y)
    whole = fit(LocalBackend(), source, settings)
    steps = [record.step for record in whole.history if record.phase == "layers"]

    cuts = [steps[2], steps[-1]]

    def cut_off(record):
        if record.step == cuts[0]:
            del cuts[0]
            raise KeyboardInterrupt

    while cuts:
        with pytest.raises(KeyboardInterrupt):
            fit(
                LocalBackend(),
                source,
                settings,
                observers=[cut_off],
                checkpoints=Checkpoints(tmp_path, settings),
            )
    resumed = fit(LocalBackend(), source, settings, checkpoints=Checkpoints(tmp_path, settings))
    assert resumed.resumed_at_step == steps[-1]
    hurried = replace(settings, max_seconds=1e-3)
    again = fit(LocalBackend(), source, hurried, checkpoints=Checkpoints(tmp_path, hurried))
    for model in resumed.model, again.model, load_model(tmp_path):
        np.testing.assert_allclose(model.predict(NEW), whole.model.predict(NEW), atol=1e-9)


def test_max_seconds_ends_the_layers_with_what_they_have_learnt(quick_layers, monkeypatch):
    late = []

    def watch(record):
        if record.phase == "layers" and (record.validation_score or 0) > 0.5:
            late.append(record.step)
            monkeypatch.setattr("dpoly.layers.loop.monotonic", lambda: np.inf)

    result = fit(LocalBackend(), source_of(X, Y), Settings(**QUICK, max_seconds=1000), observers=[watch])
    assert (result.summary()["stop_reason"], result.summary()["steps"]) == ("max_seconds", late[0])
    assert error(result.model.predict(NEW)) < 0.8


def test_a_small_table_trains_its_layers_in_the_shares_that_are_asked_for(quick_layers):
    model = GECORegressor(**QUICK, shares=3, random_state=0).fit(X, Y)
    assert model.shares_ == 3
    assert error(model.predict(NEW)) < 0.5


def test_the_commands_train_show_and_refuse_layers(quick_layers, tmp_path):
    pd.DataFrame(X, columns=list("abcde")).assign(y=Y).to_csv(table := tmp_path / "t.csv", index=False)
    train = "train", table, "--target", "y", "--workers", 0
    assert dpoly(*train, "--dry-run")["layers"]["kept"] == "if validation gains"
    assert dpoly(*train, "--dry-run", "--layers", 0)["layers"] is None
    assert dpoly(*train, "--layers", 3, "-o", model := tmp_path / "m")["layers"] == load(model).layers_ == 3
    described = dpoly("inspect", model)
    assert described["layers"] == 3
    assert described["mix"]["layers"] > 0.8
    assert described["left_out"] > 0.8
    assert {each["feature"] for each in described["importances"][:3]} == set("abc")
    assert "layers" in refused(*train, "--layers", -1, "-o", tmp_path / "other")
