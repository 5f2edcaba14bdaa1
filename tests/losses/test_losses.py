"""Each loss's derivatives and convex conjugate, checked numerically and against scikit-learn."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import log_loss, mean_tweedie_deviance

from dpoly.losses.hinge import SquaredHinge
from dpoly.losses.huber import Huber
from dpoly.losses.logistic import Logistic
from dpoly.losses.multilabel import LogisticLabels
from dpoly.losses.squared import Squared
from dpoly.losses.tweedie import Tweedie

ALL = [Logistic(), Squared(), SquaredHinge(), Huber(0.7), LogisticLabels()]


def example(outputs, rows=50):
    """Returns random raw predictions and targets coded as ±1, both (outputs, rows), and the rows' class numbers."""
    rng = np.random.default_rng(0)
    codes = rng.integers(max(outputs, 2), size=rows)
    y = np.where(np.arange(max(outputs, 2))[:, None] == codes, 1.0, -1.0)[-outputs:]
    return 2 * rng.standard_normal((outputs, rows)), y, codes


@pytest.mark.parametrize("loss", ALL, ids=str)
@pytest.mark.parametrize("outputs", [1, 4])
def test_slopes_and_curvature_match_finite_differences(loss, outputs):
    raw, y, _ = example(outputs)
    for k, step in enumerate(1e-6 * np.eye(outputs)[:, :, None]):
        above, below = loss.evaluate(raw + step, y), loss.evaluate(raw - step, y)
        np.testing.assert_allclose(loss.evaluate(raw, y)[1][k], (above[0] - below[0]) / 2e-6, atol=1e-7)
        bend = (above[1][k] - below[1][k]) / 2e-6
        np.testing.assert_allclose(loss.curvature(raw, y)[k][bend > 1e-3], bend[bend > 1e-3], atol=1e-6)


@pytest.mark.parametrize("loss", ALL, ids=str)
@pytest.mark.parametrize("shrink", [1.0, 0.4, 0.0])
def test_conjugate_is_the_supremum(loss, shrink):
    raw, y, _ = example(1, rows=12)
    slope = shrink * loss.evaluate(raw, y)[1]
    grid = np.linspace(-30, 30, 60001)[None]
    best = [
        np.max(s * grid - loss.evaluate(grid, np.full_like(grid, t))[0])
        for s, t in zip(slope[0], y[0], strict=True)
    ]
    np.testing.assert_allclose(loss.conjugate(slope, y)[0], best, atol=1e-6)


@pytest.mark.parametrize("power", [1, 1.2, 1.9, 2])
def test_a_tweedie_loss_is_half_the_deviance_with_its_derivatives_and_conjugate(power):
    rng, loss = np.random.default_rng(0), Tweedie(power)
    raw, y = rng.standard_normal((1, 40)), rng.poisson(2, (1, 40)) + 0.5 * (power == 2)
    (values, slopes), above, below = (loss.evaluate(raw + step, y) for step in (0, 1e-6, -1e-6))
    assert 2 * values.mean() == pytest.approx(mean_tweedie_deviance(y[0], np.exp(raw[0]), power=power))
    np.testing.assert_allclose(slopes[0], (above[0] - below[0]) / 2e-6, atol=1e-7)
    np.testing.assert_allclose(loss.curvature(raw, y), (above[1] - below[1]) / 2e-6, atol=1e-7)
    np.testing.assert_allclose(loss.conjugate(slopes, y), slopes * raw - values, atol=1e-9)


def test_softmax_is_scikit_learns_log_loss():
    raw, y, codes = example(4)
    assert Logistic().evaluate(raw, y)[0].mean() == pytest.approx(log_loss(codes, softmax(raw, axis=0).T))


@pytest.mark.parametrize("outputs", [1, 3])
def test_extreme_margins_give_no_overflow_and_no_denormals(outputs):
    raw, y, _ = example(outputs)
    values, slopes = Logistic().evaluate((1e4 * raw).astype("f4"), y.astype("f4"))
    assert np.isfinite(values).all()
    assert slopes.dtype == np.float32
    assert np.all((slopes == 0) | (np.abs(slopes) > 1e-20))
