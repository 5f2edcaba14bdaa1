"""Going on from the weights of an earlier model, once the blocks of a later fit are loaded."""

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
    """An earlier `model`, its `function` on the later fit's features, and the `places` of its own features among
    those."""

    model: Model
    function: Polynomial
    places: Any
    lost: float  # This is as in `Earlier`.


def warm_start(earlier: Earlier, data: Loaded) -> tuple[Loaded, State, Warm]:
    """A state with the model's network, and the data with the centre that this needs."""
    function, places = transferred(model := earlier.model, data.prepared.coding.encoding)
    network, problem, settings = function.network, data.problem, data.settings
    if (
        network.n_units > settings.neurons
        and settings.n_neurons != "auto"
        and not settings.allowed_groups  # A model of named pairs stores more squares than its solver had.
        or network.n_cubes
        and settings.degree == 2
    ):
        raise DpolyError(
            f"A warm start cannot shrink the {network.n_units} neurons of the earlier fit, nor its depth."
        )
    if network.n_cubes:
        # Around another centre a cube has terms of degree 2, for which the network may have no room.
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
    """The model with any product layers of the one that it went on from, for a fit that had no time to train them."""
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
