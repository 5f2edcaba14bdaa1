"""Scores on rows that a network was not trained on, for the report."""

from collections import deque
from dataclasses import replace

from dpoly.blocks.block import Block
from dpoly.data.blocks import Coding
from dpoly.engine.share import to_host
from dpoly.geco.kernels.network import Point, raw_prediction
from dpoly.geco.problem import Problem
from dpoly.geco.schedule import Schedule
from dpoly.geco.search import SEARCH_CELLS, splits
from dpoly.geco.solve import solve
from dpoly.geco.state import State
from dpoly.scores import ClassScores, RegressionScores, Scores


def holdout(problem: Problem, schedule: Schedule, state: State, coding: Coding) -> tuple[Scores, str] | None:
    """The scores, and a sentence on whose they are. None where the rows cannot be split."""
    if not splits(problem.summary):
        return None
    training, held = splits(problem.summary)[0]
    network, method = state.network, "The saved model, on validation rows that it was not trained on."
    if not problem.summary.held_out_rows and not schedule.settings.early_stopping:
        method = "The saved model uses all rows. These scores are of one with its settings, fitted without these rows."
        if state.chosen is not None:
            network = state.chosen.networks[0]
            method += " They also chose alpha."
        else:
            settings = replace(schedule.settings, alpha=state.alpha, linear_alpha=state.ridge, certify=False)
            rest = replace(problem, rows=training).on_at_most(
                SEARCH_CELLS / (problem.summary.cells_per_row + 1)
            )
            (last,) = deque(
                solve(rest, replace(schedule, settings=settings), settings.task == "classify"), maxlen=1
            )
            network = last.network
    return problem.engine.reduce(score_block, problem.point(network), coding, rows=held), method


def score_block(block: Block, point: Point, coding: Coding) -> Scores:
    raw, y, weight = (to_host(a).astype(float) for a in (raw_prediction(block, point), block.y, block.weight))
    targets = coding.targets
    assert targets is not None
    if targets.classes is None:
        return RegressionScores.of(point.loss.inverse_link(targets.decode(raw)), targets.decode(y), weight)
    return ClassScores.of(
        raw.T, targets.decode(y), weight * coding.weight_scale, point.loss.has_probabilities
    )
