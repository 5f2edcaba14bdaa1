"""Scores on rows that a network was not trained on, for the report."""

from collections import deque
from dataclasses import replace

from dpoly.blocks.block import Block
from dpoly.data.blocks import Coding
from dpoly.engine.share import to_host
from dpoly.geco.kernels.network import Point, raw_prediction
from dpoly.geco.loop import run
from dpoly.geco.plan import SEARCH_CELLS, plan
from dpoly.geco.state import State
from dpoly.geco.validation import splits
from dpoly.jobs.load import Loaded
from dpoly.losses.coding import LabelCoding
from dpoly.scores import ClassScores, LabelScores, RegressionScores, Scores


def holdout(data: Loaded, state: State) -> tuple[Scores, str] | None:
    """The scores, and a sentence on whose they are. None where the rows cannot be split, or time ran out."""
    problem, settings = data.problem, data.settings
    if not splits(problem.summary):
        return None
    training, held = splits(problem.summary)[0]
    network, method = state.chosen.network, "The saved model, on validation rows that it was not trained on."
    if state.validated is state.chosen.network:
        method += " They also chose alpha."
    elif not data.plan.stages[-1].folds:
        method = "The saved model uses all rows. These scores are of one with its settings, fitted without these rows."
        if state.validated is not None:
            network = state.validated
            method += " They also chose alpha."
        else:
            rest = replace(problem, rows=training).on_at_most(SEARCH_CELLS / (data.shape.cells_per_row + 1))
            result = data.model(state).result
            given = {
                name: result[name]
                for name in ("alpha", "linear_alpha", "cube_alpha", "frequency_power")
                if result[name] is not None
            }
            settings = replace(settings, certify=False, **given)
            planned = plan(replace(data.shape, rows=round(rest.n_rows)), settings, data.residency)
            (last,) = deque(run(rest, planned, settings), maxlen=1)
            if last.stop_reason == "max_seconds":
                return None
            network = last.chosen.network
    return problem.engine.reduce(score_block, problem.point(network), data.prepared.coding, rows=held), method


def score_block(block: Block, point: Point, coding: Coding) -> Scores:
    raw, y, weight = (to_host(a).astype(float) for a in (raw_prediction(block, point), block.y, block.weight))
    targets = coding.targets
    assert targets is not None
    if isinstance(targets, LabelCoding):
        return LabelScores.of(
            raw.T, targets.decode(y), weight * coding.weight_scale, point.loss.has_probabilities
        )
    if targets.classes is None:
        return RegressionScores.of(
            raw.T * targets.scale + targets.offset, targets.decode(y), weight, point.loss
        )
    return ClassScores.of(
        raw.T, targets.decode(y), weight * coding.weight_scale, point.loss.has_probabilities
    )
