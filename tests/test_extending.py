"""Extending dpoly stays simple: a new option needs one field, and a new loss or kind of column needs one
registered class.
"""

from dataclasses import dataclass

import click
import numpy as np
import onnxruntime
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from click.testing import CliRunner
from helpers import dpoly, plain_store
from scipy.special import xlogy
from sklearn.base import BaseEstimator, clone
from sklearn.linear_model import PoissonRegressor

from dpoly import DpolyError, GECORegressor, load
from dpoly.cli.flags import flags_of
from dpoly.columns import infer
from dpoly.columns.base import Column
from dpoly.estimators.parameters import public_estimator
from dpoly.geco.settings import Settings
from dpoly.losses import LOSSES
from dpoly.losses.base import Loss
from dpoly.losses.coding import AmountCoding
from dpoly.options import Number, option


def test_one_field_gives_a_check_a_flag_a_parameter_and_a_saved_key():
    @dataclass(frozen=True)
    class More(Settings):
        warm_up: int = option(3, Number(1, 9, whole=True), "Steps to warm up.")

    @click.command()
    @flags_of(More)
    def command(warm_up, **others):
        click.echo(More(warm_up=warm_up).parameters()["warm_up"])

    @public_estimator(More, "regress")
    class Estimator(BaseEstimator):
        """PARAMETERS"""

    assert CliRunner().invoke(command, ["--warm-up", "5"]).output == "5\n"
    assert "Steps to warm up.  [default: 3]" in CliRunner().invoke(command, ["--help"]).output
    assert clone(Estimator(warm_up=5)).get_params()["warm_up"] == 5
    assert "warm_up : int, default=3" in Estimator.__doc__
    with pytest.raises(DpolyError, match="warm_up must be a whole number from 1 to 9"):
        More(warm_up=10)
    with pytest.raises(TypeError, match="warm_down"):
        Estimator(warm_down=1)


class Counts(Loss):
    """Half the Poisson deviance, with a log link."""

    def evaluate(self, raw, y):
        return (np.exp(raw) - y * raw + xlogy(y, y) - y).sum(axis=0), np.exp(raw) - y

    def curvature(self, raw, y):
        return np.exp(raw)

    def conjugate(self, slope, y):
        return xlogy(slope + y, slope + y) - slope - xlogy(y, y)

    def coding(self, targets, standardize):
        mean, _ = targets.moments()
        return AmountCoding(np.zeros_like(mean), np.ones_like(mean))

    def link(self, mean):
        return np.log(mean)

    def inverse_link(self, raw):
        return np.exp(raw)


def test_a_registered_loss_trains_predicts_and_is_scored_through_its_link(monkeypatch, tmp_path):
    monkeypatch.setitem(LOSSES["regress"], "counts", f"{__name__}:Counts")
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (3000, 3))
    rate = np.exp(1 + X[:, 0] + X[:, 1] * X[:, 2])
    y = rng.poisson(rate)
    linear = GECORegressor(0, loss="counts", alpha=0, tol=0).fit(X, y)
    np.testing.assert_allclose(
        linear.predict(X), PoissonRegressor(alpha=0, tol=1e-10).fit(X, y).predict(X), rtol=1e-5
    )
    store = plain_store(tmp_path / "s", X, y)
    assert dpoly("train", store, "-o", tmp_path / "m", "--loss", "counts")["task"] == "regress"
    assert load(tmp_path / "m").score(X, rate) > 0.99
    assert dpoly("evaluate", tmp_path / "m", store)["r2"] == pytest.approx(load(tmp_path / "m").score(X, y))


@dataclass(frozen=True)
class Bearing(Column):
    """A compass bearing such as 270deg. Its features are its sine and its cosine."""

    kind = "bearing"
    width = 2

    @classmethod
    def recognises(cls, profile, hints):
        return pc.all(pc.ends_with(profile.common(hints.markers)[0], "deg")).as_py()

    def labels(self):
        return [f"{self.name}.east", f"{self.name}.north"]

    def read(self, array, where):
        def degrees(texts):
            return pd.to_numeric(texts.to_pandas().str.removesuffix("deg"), errors="coerce").to_numpy()

        return self.parsed(array, degrees, where, "is not a bearing.")[:, None]

    def to_arrow(self, values):
        return pa.array([None if np.isnan(value) else f"{value}deg" for value in values[:, 0]], pa.string())

    def features(self, values):
        return np.hstack([np.sin(np.radians(values)), np.cos(np.radians(values))])

    def onnx_features(self, graph, value):
        angle = graph("Mul", value, np.pi / 180)
        return graph.concat([graph("Sin", angle), graph("Sin", graph("Add", angle, np.pi / 2))])


def test_one_class_and_one_registration_give_a_kind_of_column_everywhere(tmp_path, monkeypatch):
    monkeypatch.setattr(infer, "KINDS", [Bearing, *infer.KINDS])
    degrees = np.random.default_rng(0).integers(0, 360, 400).astype(float)
    y = np.cos(np.radians(degrees - 40))
    degrees[7] = np.nan
    table = pd.DataFrame({"wind": [f"{each:g}deg" if each >= 0 else None for each in degrees]})
    table.assign(y=y).to_csv(tmp_path / "t.csv", index=False)
    dpoly("import", tmp_path / "t.csv", tmp_path / "s", "--target", "y")
    assert "bearing" in str(dpoly("train", tmp_path / "s", "-o", tmp_path / "m")["columns"])
    model = load(tmp_path / "m")
    assert model.score(table, y) > 0.99 and list(model.explain(table)) == ["wind", "baseline"]
    np.testing.assert_allclose(GECORegressor().fit(table, y).predict(table), model.predict(table), atol=1e-7)
    model.to_onnx(tmp_path / "m.onnx")
    (served,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"wind": degrees[:, None]})
    np.testing.assert_allclose(served, model.predict(table), atol=1e-7)
