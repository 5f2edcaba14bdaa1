"""Splits the rows into training and validation rows, and scores networks on the validation rows."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dpoly.blocks.block import EARLIER_FOLD, FOLDS, HELD_OUT, LAST_FOLD, Rows
from dpoly.geco.kernels import network as kernels
from dpoly.geco.moments import Summary
from dpoly.geco.plan import EARLIER_WEIGHT, LARGEST_SHIFT, LEVEL_SHARE
from dpoly.geco.problem import Problem
from dpoly.geco.state import Validation
from dpoly.linalg.krylov import Floats
from dpoly.models.network import Network

# One split's training problem, its validation rows, its fitted network, and any earlier network (the "rival")
# with which that one is compared.
Fitted = tuple[Problem, Rows, Network, Network | None]


def splits(summary: Summary) -> list[tuple[Rows, Rows]]:
    """The possible pairs of training rows and validation rows. The list may be empty.

    Large groups of rows can make the folds uneven. A split whose validation fold has under half, or over one
    and a half times, the expected size is listed after the others.
    """
    if summary.held_out_rows:
        return [(Rows(), Rows((HELD_OUT,)))]
    if summary.by_time:
        return [(Rows((LAST_FOLD,)), Rows(tuple(range(LAST_FOLD))))]
    folds = [fold for fold in range(summary.validating_folds) if 0 < summary.fold_rows[fold] < summary.rows]
    folds.sort(key=lambda fold: round(FOLDS * summary.fold_rows[fold] / summary.rows) != 1)
    return [(Rows(tuple(f for f in range(FOLDS) if f != fold)), Rows((fold,))) for fold in folds]


def scored_rows(summary: Summary) -> Rows:
    """The rows on which a fit's validation score is reported. With a time column, these are only the latest rows."""
    return Rows(tuple(range(EARLIER_FOLD))) if summary.by_time else splits(summary)[0][1]


def level_shifts(slopes: Floats, curvatures: Floats) -> Floats:
    """The shift of the raw prediction that removes most of a model's bias in each period of the latest rows.

    `slopes` and `curvatures` are the sums of the loss's first and second derivatives over each period. The
    shift is LEVEL_SHARE times the clipped Newton step.
    """
    steps = np.divide(-slopes, curvatures, out=np.zeros_like(slopes), where=curvatures > 0)
    return LEVEL_SHARE * np.clip(np.nan_to_num(steps), -LARGEST_SHIFT, LARGEST_SHIFT)


def validate(
    fits: Sequence[Fitted], rival_score: float = math.inf, most_rows: float = math.inf
) -> Validation:
    """Scores each fit's network on its validation rows, and pools the results.

    `rival_score` is the score of the earlier networks with which the fits are compared. A network that was
    fitted to a sample is scored on no more rows than that sample has, and none is scored on more than
    `most_rows`. These passes run even after the deadline, so that the work of the last trial is not lost.
    """
    problem, rows, network, rival = fits[0]
    if not (problem.summary.by_time and problem.summary.fold_rows[EARLIER_FOLD]):
        return _mean_scores(fits, rival_score, most_rows)
    parts = (replace(rows, folds=folds) for folds in (tuple(range(EARLIER_FOLD)), (EARLIER_FOLD,)))
    return _geometric_mean(
        [_mean_scores([(problem, part, network, rival)], rival_score, most_rows) for part in parts]
    )


def _geometric_mean(parts: list[Validation]) -> Validation:
    """Combines the validation on the latest rows with that on earlier rows, by a weighted geometric mean of the scores.

    Most of the error on the latest rows may be irreducible for every trial, and in an arithmetic mean it
    would hide all progress on the earlier rows. The standard error is propagated to first order.
    """
    shares, scores = np.array([1 - EARLIER_WEIGHT, EARLIER_WEIGHT]), np.array([part.score for part in parts])

    def mean(values: Sequence[float] | Floats) -> float:
        return float(np.prod(np.maximum(values, 0) ** shares))

    score, errors = mean(scores), [part.error for part in parts if part.error is not None]
    relative = np.divide([part.standard_error for part in parts], scores, out=0 * shares, where=scores > 0)
    return Validation(
        sum(part.rows for part in parts),
        float(shares @ [part.loss for part in parts]),
        score,
        mean([part.constant_score for part in parts]),
        score * float(np.linalg.norm(shares * relative)),
        float(shares @ errors) if len(errors) == len(parts) else None,
        mean([part.score + part.lead for part in parts]) - score,
    )


def _mean_scores(fits: Sequence[Fitted], rival_score: float, most_rows: float) -> Validation:
    """The `Validation` whose figures are means over the validation rows of all the fits together."""
    # Each row's difference from the rival's score is clipped at rival_score * √rows. One row then moves the
    # mean difference by no more than the standard error of a score without heavy tails.
    sums, limit = [], rival_score * math.sqrt(sum(problem.summary.count(rows) for problem, rows, *_ in fits))
    for problem, rows, network, rival in fits:
        held = replace(problem, rows=replace(rows, digits=problem.rows.digits))
        held = held.on_at_most(most_rows if problem.rows.fraction == 1 else min(problem.n_rows, most_rows))
        constant, shifts = problem.loss.constant(problem.summary.target_mean), None
        points = problem.point(network), constant, *([problem.point(rival)] if rival else [])
        if problem.summary.by_time:
            shifts = level_shifts(
                *problem.engine.reduce(kernels.fold_derivatives, problem.loss, points, rows=held.rows)
            )
        sums.append(
            problem.engine.reduce(kernels.validate, problem.loss, points, shifts, limit, rows=held.rows)
        )
    weight, *totals = (float(sum(each)) for each in zip(*sums, strict=True))
    weight = weight or 1.0
    loss, score, constant_score, lead, squared_lead, *error = (total / weight for total in totals)
    return Validation(
        weight, loss, score, constant_score, math.sqrt(squared_lead / weight), next(iter(error), None), lead
    )
