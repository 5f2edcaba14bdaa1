"""Going on from a fitted model, on the same or on other rows."""

import math
from dataclasses import replace

import numpy as np

from dpoly.errors import DpolyError
from dpoly.geco.loop import warm_state
from dpoly.geco.plan import FREQUENCY_POWERS
from dpoly.geco.settings import Settings
from dpoly.geco.state import Penalty, State
from dpoly.jobs.load import Loaded
from dpoly.models.deep import Deep
from dpoly.models.model import Model


def warm_start(model: Model, data: Loaded) -> tuple[Loaded, State | None]:
    """A state with the model's network, without any product layers, and the data with the centre that this needs."""
    _check_shape(model, data)
    if model.result["alpha"] is None:  # The earlier fit ran out of time before it had a network.
        return data, None
    network, center, problem = model.function.network, model.function.center, data.problem
    if network.n_cubes:
        # Around another centre a cube has terms of degree 2, for which the network may have no room.
        problem = replace(problem, whitening=replace(problem.whitening, mean=center))
    else:
        network = network.shifted(problem.whitening.mean - center)
    network = replace(network, intercept=network.intercept - data.targets.offset).scaled(
        1 / data.targets.scale
    )
    alpha = model.result["alpha"]
    cubes = model.result["cube_alpha"] if model.parameters["depth"] == 3 else alpha
    power = model.result.get("frequency_power")
    penalty = Penalty(
        model.result["linear_alpha"],
        alpha,
        math.inf if cubes is None else cubes,
        FREQUENCY_POWERS[0] if power is None else power,
    )
    return replace(data, problem=problem), warm_state(
        data.plan, data.settings, problem.to_z(network), penalty
    )


def with_earlier_layers(model: Model, earlier: Model) -> Model:
    """The model with any product layers of the one that it went on from, for a fit that had no time for its own."""
    if not isinstance(old := earlier.function, Deep):
        return model
    new, shift = model.function, model.function.center - old.center
    stacks = tuple(replace(stack, bias=stack.bias + stack.layer @ shift) for stack in old.stacks)
    kept = Deep(new.center, new.network, new.deviation, old.weight, stacks)
    return replace(
        model, function=kept, result=model.result | {"layers": old.n_layers, "mix": earlier.result.get("mix")}
    )


def warm_settings(model: Model, settings: Settings) -> Settings:
    """The settings, with the model's number of product layers unless they give one. Refuses what cannot go on."""
    if model.kind == "vanishing":
        raise DpolyError("A warm start needs a polynomial network, and this is a VCA model.")
    if settings.curves not in ("auto", model.curves is not None):
        raise DpolyError(
            f"The earlier fit had {'curves' if model.curves else 'no curves'}, and a warm start must have the same."
        )
    return replace(settings, layers=model.function.n_layers) if settings.layers == "auto" else settings


def _check_shape(model: Model, data: Loaded) -> None:
    network = model.function.network
    classes, settings = data.targets.classes, data.settings
    same_classes = classes is None or np.array_equal(np.asarray(model.classes), classes)
    if not same_classes or (network.n_outputs, network.layer.shape[1]) != (
        data.shape.n_outputs,
        data.shape.width,
    ):
        raise DpolyError("A warm start needs the features and the classes or outputs of the earlier fit.")
    if (
        network.n_units > settings.neurons
        and settings.n_neurons != "auto"
        or network.n_cubes
        and settings.degree == 2
    ):
        raise DpolyError(
            f"A warm start cannot shrink the {network.n_units} neurons of the earlier fit, nor its depth."
        )
