"""Splitting the rows into training and validation, and scoring networks on the latter."""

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

Fitted = tuple[Problem, Rows, Network, Network | None]


def splits(summary: Summary) -> list[tuple[Rows, Rows]]:
    """The ways to split the rows into training and validation, which may be none.

    Large groups can make the folds uneven. A fold of under half or over one and a half times its fair size
    comes after the others.
    """
    if summary.held_out_rows:
        return [(Rows(), Rows((HELD_OUT,)))]
    if summary.by_time:
        return [(Rows((LAST_FOLD,)), Rows(tuple(range(LAST_FOLD))))]
    folds = [fold for fold in range(summary.validating_folds) if 0 < summary.fold_rows[fold] < summary.rows]
    folds.sort(key=lambda fold: round(FOLDS * summary.fold_rows[fold] / summary.rows) != 1)
    return [(Rows(tuple(f for f in range(FOLDS) if f != fold)), Rows((fold,))) for fold in folds]


def scored_rows(summary: Summary) -> Rows:
    """The rows of a fit's validation score. With a time column, those are the latest alone."""
    return Rows(tuple(range(EARLIER_FOLD))) if summary.by_time else splits(summary)[0][1]


def level_shifts(slopes: Floats, curvatures: Floats) -> Floats:
    """Most of the Newton step towards the right level in each period of the latest rows, from sums over those
    periods."""
    steps = np.divide(-slopes, curvatures, out=np.zeros_like(slopes), where=curvatures > 0)
    return LEVEL_SHARE * np.clip(np.nan_to_num(steps), -LARGEST_SHIFT, LARGEST_SHIFT)


def validate(
    fits: Sequence[Fitted], rival_score: float = math.inf, most_rows: float = math.inf
) -> Validation:
    """The means over several fits: a problem, its validation rows, its network, and any rival to compare with.

    A network that was fitted to a sample is scored on no more rows than that sample has, and none is scored on over
    `most_rows`. These rounds run
    even after the deadline, so that the work of the last trial is not lost.
    """
    problem, rows, network, rival = fits[0]
    if not (problem.summary.by_time and problem.summary.fold_rows[EARLIER_FOLD]):
        return _means(fits, rival_score, most_rows)
    parts = (replace(rows, folds=folds) for folds in (tuple(range(EARLIER_FOLD)), (EARLIER_FOLD,)))
    return _geometric_mean(
        [_means([(problem, part, network, rival)], rival_score, most_rows) for part in parts]
    )


def _geometric_mean(parts: list[Validation]) -> Validation:
    """Of the scores on the latest rows and on the earlier ones.

    Most of the error on the latest rows may be beyond any trial's reach, and in a plain mean it would hide all
    progress on the others. The standard error is that of the first-order change.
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


def _means(fits: Sequence[Fitted], rival_score: float, most_rows: float) -> Validation:
    # With this limit, one row moves the lead by no more than the noise of a score that has no heavy tail.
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
