"""The end of a constrained fit: balancing its predictions, and naming a direction that the data opposes."""

import warnings
from dataclasses import replace
from time import monotonic

import numpy as np

from dpoly.blocks.block import Block
from dpoly.geco.kernels.network import Point, raw_prediction
from dpoly.geco.validation import splits
from dpoly.jobs.load import Loaded
from dpoly.models.model import Model
from dpoly.models.network import Network

BALANCING_STEPS = 2  # Each of Newton's steps squares an imbalance of about 1%.


def balanced(data: Loaded, model: Model, network: Network) -> Model:
    """The model with the best intercept for its other terms, so that its predictions add up to the training targets.

    Descent stops at the statistical error, and the constraints then move the curves, which leaves the total about 1%
    off. Only a loss that fits a mean has such a total.
    """
    problem, loss = data.problem, data.prepared.loss
    if (
        not (loss.has_log_link or loss.has_probabilities or model.loss == "squared")
        or monotonic() > problem.deadline
    ):
        return model
    rows = splits(problem.summary)[0][0] if data.settings.early_stopping else problem.rows
    point, shift = data.point(network), 0.0
    for _ in range(BALANCING_STEPS):
        slope, curvature = problem.engine.reduce(intercept_derivatives, point, shift, rows=rows)
        shift -= float(np.clip(np.nan_to_num(slope / max(curvature, 1e-300)), -1, 1))
    return replace(model, function=model.function.raised(np.atleast_1d(shift * data.targets.scale)))


def intercept_derivatives(block: Block, point: Point, shift: float) -> tuple[float, float]:
    raw = raw_prediction(block, point) + shift
    each = point.loss.evaluate(raw, block.y)[1], point.loss.curvature(raw, block.y)
    slope, curvature = (float((values * block.weight).sum(dtype=np.float64)) for values in each)
    return slope, curvature


def warn_of_opposed_columns(data: Loaded, model: Model, network: Network) -> None:
    if not (constraints := data.problem.constraints):
        return
    columns = model.schema.input_columns
    if names := [repr(columns[j].name) for j in constraints.opposed(data.problem.to_x(network).layer[0])]:
        subject = "prediction" if model.classes is None else f"chance of the class {model.output_names[0]!r}"
        warnings.warn(
            f"The data goes against the direction that was given for {', '.join(names)}, so the model leaves out most "
            f"of that effect. A direction is that of the {subject}.",
            stacklevel=1,
        )
