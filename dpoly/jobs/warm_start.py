"""The second part of a warm start, which converts the earlier model's weights once the new blocks are loaded."""

import math
from dataclasses import dataclass, replace
from typing import Any

from dpoly.errors import DpolyError
from dpoly.geco.loop import warm_state
from dpoly.geco.plan import FREQUENCY_POWERS
from dpoly.geco.state import Penalty, State
from dpoly.jobs.load import Loaded
from dpoly.models.deep import Deep
from dpoly.models.model import Model
from dpoly.models.polynomial import Polynomial
from dpoly.models.transfer import transferred
from dpoly.prepass.encoding import Earlier


@dataclass(frozen=True)
class Warm:
    """The earlier model from whose weights a fit continues.

    `function` is the function of `model`, rewritten in terms of the new fit's features. `places` gives the
    index among the new features of each of the model's features, or -1 if it has none.
    """

    model: Model
    function: Polynomial
    places: Any
    # The fraction of its advantage over a constant that the model has lost on the earlier and new rows
    # together.
    lost: float


def warm_start(earlier: Earlier, data: Loaded) -> tuple[Loaded, State, Warm]:
    """Return the data, a solver state that holds the earlier model's network, and the converted earlier model.

    If the network has cubic units, the returned data is centred on the earlier model's feature means.
    """
    function, places = transferred(model := earlier.model, data.prepared.coding.encoding)
    network, problem, settings = function.network, data.problem, data.settings
    if (
        network.n_units > settings.neurons
        and settings.n_neurons != "auto"
        # A model that is restricted to named pairs of columns stores more squared units than its solver used,
        # so its number of units is not compared with the limit.
        and not settings.allowed_groups
        or network.n_cubes
        and settings.degree == 2
    ):
        raise DpolyError(
            f"A warm start cannot shrink the {network.n_units} neurons of the earlier fit, nor its depth."
        )
    if network.n_cubes:
        # Recentring a cubic unit creates quadratic terms, for which the network may have no spare neurons.
        # The fit therefore keeps the earlier model's centre.
        problem = replace(problem, whitening=replace(problem.whitening, mean=function.center))
    else:
        network = network.shifted(problem.whitening.mean - function.center)
    network = replace(network, intercept=network.intercept - data.targets.offset).scaled(
        1 / data.targets.scale
    )
    alpha, power = model.result["alpha"], model.result.get("frequency_power")
    cubes = model.result["cube_alpha"] if model.parameters["depth"] == 3 else alpha
    penalty = Penalty(
        model.result["linear_alpha"],
        alpha,
        math.inf if cubes is None else cubes,
        FREQUENCY_POWERS[0] if power is None else power,
    )
    state = warm_state(data.plan, settings, problem.to_z(network), penalty)
    return replace(data, problem=problem), state, Warm(model, function, places, earlier.lost)


def with_earlier_layers(model: Model, warm: Warm) -> Model:
    """Return `model` with the earlier model's product layers, if it had any.

    This is for a warm start that had no time to train the layers further.
    """
    if not isinstance(old := warm.function, Deep):
        return model
    new, shift = model.function, model.function.center - old.center
    stacks = tuple(replace(stack, bias=stack.bias + stack.layer @ shift) for stack in old.stacks)
    kept, lineage = Deep(new.center, new.network, new.deviation, old.weight, stacks), warm.model.lineage or {}
    notes = [note | {"knots": warm.places[note["knots"]]} for note in lineage["stacks"]]
    return replace(
        model,
        function=kept,
        result=model.result | {"layers": old.n_layers, "mix": warm.model.result.get("mix")},
        lineage=(model.lineage or {}) | {"stacks": notes, "noise": lineage["noise"]},
    )
