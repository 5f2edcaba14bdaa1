"""Prediction intervals, by split conformal prediction with a model of the size of each row's error.

A row's *spread* is the expected absolute error of its prediction. The logarithm of the spread is a smooth additive
function of the row's features, plus a piecewise-linear curve of its *guide*, which is usually its raw prediction.

The *scores* are the validation rows' errors, each divided by the spread that a fit without that row predicts for it.
An interval is the prediction plus the spread times a low and a high quantile of those scores.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse

from dpoly.errors import DpolyError
from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Curves
from dpoly.models.network import Array

# A model keeps at most this many quantiles of the conformal scores, which allows a coverage of up to 99.9%.
MOST_SCORES = 1999
# The regression of the spread has at most MOST_TERMS terms for the features. A number with a curve gets at
# most MOST_RAMPS of them, each a ramp that rises from 0 to 1 over one range of its quantiles.
MOST_TERMS, MOST_RAMPS = 300, 5
# The spread's curve in the guide (the raw prediction) has knots at the quantiles GUIDE_KNOTS. Its ramps are
# multiplied by GUIDE_SCALE, so that the ridge penalises them less than the features' terms.
GUIDE_KNOTS, GUIDE_SCALE = np.array([0, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 1]), 3.0
# The candidate strengths of the ridge penalty, among which leave-one-out validation chooses.
RIDGES = 4.0 ** np.arange(7)
# The number of Fisher scoring steps in the regression of the spread.
ITERATIONS = 8
# In the regression of the spread, an absolute error counts as exceeding its predicted spread by at most
# this many spreads, so that no outlier dominates the fit.
LARGEST_STEP = 6
# A row's spread is kept within this factor of the mean absolute error, both above and below.
WIDEST_RATIO = 100


@dataclass(frozen=True)
class Spread:
    """A regression's model of the size of its errors (the spread). Each array has a row for each target.

    The logarithm of a row's spread is `weights` times its centred features, plus the piecewise-linear function through
    (`knots`, `values`) at its guide, which is usually its raw prediction. That logarithm is clipped to `limits`.

    `scores` are evenly spaced quantiles of the validation errors divided by their spreads. `optimism` is the factor by
    which the errors on unseen rows exceed the model's errors on its own training rows.
    """

    weights: Floats
    knots: Floats
    values: Floats
    limits: Floats
    scores: Floats
    optimism: Floats

    def of_features(self, features: Array, center: Floats) -> Floats:
        """Return what the features add to the logarithm of the spread, of shape (rows, targets)."""
        return features @ self.weights.T - self.weights @ center

    def of_rows(self, of_features: Floats, guides: Floats) -> Floats:
        """Return each row's spread, (rows, targets), from the result of `of_features` and the rows' guides."""
        curves = [np.interp(*each) for each in zip(guides.T, self.knots, self.values, strict=True)]
        logs = of_features + np.transpose(curves)
        return np.exp(np.clip(logs, *self.limits.T))

    def supports(self, coverage: float) -> bool:
        """Whether there are enough validation scores for this coverage, which needs one score beyond each end."""
        return (self.scores.shape[1] + 1) * (1 - coverage) / 2 >= 1 - 1e-9

    def factors(self, coverage: float) -> Floats:
        """Return the multiples of the spread at which an interval of this coverage begins and ends, as (targets, 2).

        It uses the conformal rule that a new score lies below the k-th smallest of n with probability k / (n
        + 1).
        """
        count = self.scores.shape[1]
        rank = (count + 1) * (1 - coverage) / 2
        if not self.supports(coverage):
            raise DpolyError(
                f"The model's {count:,} validation scores support a coverage of up to {(count - 1) / (count + 1):.4g}, "
                f"and not {coverage:g}. Ask for less"
                + ", or train on more rows" * (count < MOST_SCORES)
                + "."
            )
        return np.array([np.interp([rank - 1, count - rank], np.arange(count), each) for each in self.scores])

    def onnx_spread(self, graph: Any, projections: str, guides: str) -> str:
        """Add the ONNX nodes that compute each row's spread as `of_rows` does. `projections` is its `of_features`."""
        widths = np.diff(self.knots)
        slopes = np.divide(np.diff(self.values), widths, out=np.zeros_like(widths), where=widths > 0)
        ramps = graph(
            "Min",
            graph("Max", graph("Sub", graph("Unsqueeze", guides, [2]), self.knots[:, :-1]), 0.0),
            widths,
        )
        curves = graph("ReduceSum", graph("Mul", ramps, slopes), [2], keepdims=0)
        logs = graph("Add", graph("Add", projections, curves), self.values[:, 0])
        return graph("Exp", graph("Min", graph("Max", logs, self.limits[:, 0]), self.limits[:, 1]))


def spread_terms(center: Floats, deviation: Floats, curves: Curves | None, unused: list[int]) -> Any:
    """Return the sparse matrix, (features, terms), that maps the features to the regressors of the spread.

    The spread is the predicted size of a row's error. A ramp is a piecewise-linear function of one number.

    Without curves the regressors are the scaled features, or none if there are over MOST_TERMS. With curves
    they are a few ramps for each number, and indicators of frequent categories and of missing values. The
    inputs whose indices are in `unused` get no regressors.
    """
    if curves is None:
        used = np.flatnonzero(deviation > 0) if len(center) <= MOST_TERMS else np.zeros(0, np.intp)
        arrays = 0.5 / deviation[used], (used, np.arange(len(used)))
        return scipy.sparse.csr_array(arrays, (len(center), len(used)))
    room, shares, blocks = MOST_TERMS // len(curves.inputs), curves.shares(center), []
    for j, (each, first, end) in enumerate(zip(curves.inputs, curves.edges, curves.edges[1:], strict=False)):
        own, count = shares[first:end], room * (j not in unused)
        if each.knots is None:
            levels = np.argsort(-own, kind="stable")[: count + 1]
            levels = levels[levels != each.common][:count]
            blocks.append(
                scipy.sparse.csr_array(
                    (np.ones(len(levels)), (levels, np.arange(len(levels)))), (len(own), len(levels))
                )
            )
            continue
        ranks, count = (
            (np.cumsum(own[:-1]) - own[:-1] / 2) / (own[:-1].sum() or 1),
            min(count, MOST_RAMPS, len(own) - 2),
        )
        ramps = np.clip(count * ranks[:, None] - np.arange(count), 0, 1)
        terms = np.vstack([ramps, own[:-1] @ ramps])
        if own[-1] > 1e-7 and room and j not in unused:
            terms = np.column_stack([terms, np.arange(len(own)) == len(own) - 1])
        blocks.append(scipy.sparse.csr_array(terms - terms[each.common]))
    return scipy.sparse.block_diag(blocks, "csr")


def fit_spread(
    features: Array,
    center: Floats,
    terms: Any,
    guides: Floats,
    errors: Floats,
    weight: Floats,
    optimism: Floats,
) -> Spread:
    """Fit the spread and the conformal scores on validation rows.

    `errors` are the targets minus the predictions, of shape (rows, targets), on rows that the model was not
    trained on. `terms` is the result of `spread_terms`.
    """
    known = features @ terms
    known = (known.toarray() if scipy.sparse.issparse(known) else known) - center @ terms
    count = min(round(weight.sum() ** 2 / (weight @ weight)), MOST_SCORES)
    weight, fields = weight * weight.sum() / (weight @ weight), []
    for guide, error in zip(guides.T, errors.T, strict=True):
        knots = np.quantile(guide, GUIDE_KNOTS)
        ramps = np.clip(
            (guide[:, None] - knots[:-1]) / np.where(np.diff(knots) > 0, np.diff(knots), np.inf), 0, 1
        )
        size = np.average(np.abs(error), weights=weight) or 1.0
        design = np.hstack([GUIDE_SCALE * ramps, known])
        base, slopes, left_out = _log_sizes(design, np.abs(error) / size, weight)
        values = np.log(size) + base + np.append(0, GUIDE_SCALE * np.cumsum(slopes[: len(knots) - 1]))
        limits = np.log(size) + np.array([left_out.min(), left_out.max()])
        scores = quantiles(error / size / np.exp(left_out), weight, np.arange(1, count + 1) / (count + 1))
        fields.append((terms @ slopes[len(knots) - 1 :], knots, values, limits, scores))
    weights, knots, values, limits, scores = map(np.array, zip(*fields, strict=True))
    return Spread(weights, knots, values, limits, scores, optimism)


def quantiles(values: Floats, weight: Floats, shares: Any) -> Floats:
    """Return weighted conformal quantiles: a new value lies below each with the probability given in `shares`."""
    order = np.argsort(values, kind="stable")
    usual = weight @ weight / weight.sum()
    ranks = (np.cumsum(weight[order]) + (usual - weight[order]) / 2) / (weight.sum() + usual)
    return np.interp(shares, ranks, values[order])


def _log_sizes(design: Floats, sizes: Floats, weight: Floats) -> tuple[float, Floats, Floats]:
    """Fit a ridge regression of absolute errors `sizes`, which have mean 1, by the Gamma deviance with a log link.

    It returns the intercept, the slopes, and each row's leave-one-out prediction of the logarithm. The Fisher
    information does not depend on the coefficients, so one eigendecomposition serves every step and every
    ridge.
    """
    mean = weight @ design / weight.sum()
    centred = design - mean
    variances, axes = np.linalg.eigh((centred.T * weight) @ centred)
    rotated, bound, fits = centred @ axes, np.log(WIDEST_RATIO), []
    squares = rotated**2
    for ridge in RIDGES:
        logs, shrinkage = np.zeros(len(sizes)), 1 / (variances + ridge)
        for _ in range(ITERATIONS):
            response = logs + np.minimum(sizes / np.exp(logs) - 1, LARGEST_STEP)
            base, slopes = weight @ response / weight.sum(), shrinkage * (weight * response @ rotated)
            logs = np.clip(fitted := base + rotated @ slopes, -bound, bound)
        leverage = np.minimum(weight * (squares @ shrinkage + 1 / weight.sum()), 0.99)
        left_out = np.clip(fitted - leverage / (1 - leverage) * (response - fitted), -bound, bound)
        ratios = sizes / np.exp(left_out)
        deviance = weight @ (
            np.minimum(ratios, (LARGEST_STEP + 1) * (1 + np.log(np.maximum(ratios / (LARGEST_STEP + 1), 1))))
            + left_out
        )
        fits.append((deviance, base - mean @ axes @ slopes, axes @ slopes, left_out))
    return min(fits, key=lambda fit: fit[0])[1:]
