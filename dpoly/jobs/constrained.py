"""The last steps of a fit with constraints, such as monotone columns.

They correct the intercept, and warn about a monotone direction that the data contradicts.
"""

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

# The number of Newton steps on the intercept. The error starts at about 1%, and each step roughly squares it.
BALANCING_STEPS = 2


def balanced(data: Loaded, model: Model, network: Network) -> Model:
    """Return the model with its intercept refitted, so that its predictions and the training targets have equal sums.

    The solver stops once its error is within statistical noise, and enforcing the constraints then moves the
    curves. Together these leave the sum about 1% off. The model is returned unchanged if its loss does not
    estimate a mean, since the sums then need not agree, or if the time is up.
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
    """Return the first and second derivatives of a block's weighted loss in the intercept, after adding `shift`."""
    raw = raw_prediction(block, point) + shift
    each = point.loss.evaluate(raw, block.y)[1], point.loss.curvature(raw, block.y)
    slope, curvature = (float((values * block.weight).sum(dtype=np.float64)) for values in each)
    return slope, curvature


def warn_of_opposed_columns(data: Loaded, model: Model, network: Network) -> None:
    """Warn about monotone columns whose effect in the data runs against the direction that the user required."""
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
