"""The paper's baseline: a depth-2 network trained by SGD, with the heuristics that the paper's section 5 lists."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from dpoly.losses.base import Array, Loss

# A network's parameters, in order: the hidden weights (units, d), the hidden biases, the output weights (1, units),
# the output bias, and for squared activations the weights (1, d) of a direct linear path from input to output.
Weights = list[Array]

# Each activation function, and its derivative as a function of the activation's input x and its output value.
ACTIVATIONS: dict[str, tuple[Callable[[Array], Array], Callable[[Array, Array], Array]]] = {
    "square": (np.square, lambda x, value: 2 * x),
    "relu": (lambda x: np.maximum(x, 0), lambda x, value: x > 0),
    "sigmoid": (expit, lambda x, value: value * (1 - value)),
}
# Learning-rate schedules. Each maps the fraction of the iterations that are done to a factor on the learning rate.
RULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "inverse": lambda done: 1 / (1 + 20 * done),
    "inverse root": lambda done: (1 + 100 * done) ** -0.5,
    "linear": lambda done: 1 - done,
}
INITIALISATIONS = ("glorot", "small", "sparse")


@dataclass(frozen=True)
class Recipe:
    """The architecture and hyperparameters of one SGD run.

    `rate` is the learning rate, `rule` names its schedule in `RULES`, and `decay` is the strength of the L2 penalty.
    A network with squared activations also gets a direct linear path from input to output, as GECO's networks have.
    """

    activation: str = "relu"
    units: int = 40
    rate: float = 0.01
    rule: str = "constant"
    batch: int = 128
    momentum: float = 0.9
    dropout: float = 0.0
    decay: float = 0.0
    initialisation: str = "glorot"


def initial(recipe: Recipe, width: int, rng: np.random.Generator) -> Weights:
    """Draws the initial weights.

    "glorot" is Glorot's uniform initialisation, "small" is a tenth of that, and "sparse" is Martens's initialisation,
    which gives each unit 15 non-zero incoming weights.
    """

    def draw(outputs: int, inputs: int) -> Array:
        weights = rng.uniform(-1, 1, (outputs, inputs)) * np.sqrt(6 / (inputs + outputs))
        if recipe.initialisation == "sparse" and inputs > 15:
            return (
                weights
                * rng.permuted(np.tile(np.arange(inputs) < 15, (outputs, 1)), axis=1)
                * np.sqrt(inputs / 15)
            )
        return weights / 10 if recipe.initialisation == "small" else weights

    direct = [np.zeros((1, width))] * (recipe.activation == "square")
    return [
        draw(recipe.units, width),
        np.zeros((recipe.units, 1)),
        draw(1, recipe.units),
        np.zeros((1, 1)),
        *direct,
    ]


def forward(recipe: Recipe, weights: Weights, X: Array, mask: Array = 1) -> tuple[Array, Array, Array]:
    """The hidden units' inputs and outputs, each (units, rows), and the raw prediction (1, rows). `mask` is dropout."""
    inputs = weights[0] @ X.T + weights[1]
    values = ACTIVATIONS[recipe.activation][0](inputs)
    return (
        inputs,
        values,
        weights[2] @ (values * mask) + weights[3] + sum(direct @ X.T for direct in weights[4:]),
    )


def gradient(recipe: Recipe, weights: Weights, X: Array, y: Array, loss: Loss, mask: Array = 1) -> Weights:
    """The gradient of the mean loss plus decay / 2 times the sum of the squared weights, biases excluded."""
    inputs, values, raw = forward(recipe, weights, X, mask)
    slopes = loss.evaluate(raw, y[None])[1] / len(y)
    hidden = weights[2].T * slopes * mask * ACTIVATIONS[recipe.activation][1](inputs, values)
    found = [
        hidden @ X,
        hidden.sum(axis=1, keepdims=True),
        slopes @ (values * mask).T,
        slopes.sum(axis=1, keepdims=True),
    ]
    found += [slopes @ X for _ in weights[4:]]
    for part, weight in zip(found[::2], weights[::2], strict=True):
        part += recipe.decay * weight
    return found


def train(
    recipe: Recipe,
    X: Array,
    y: Array,
    loss: Loss,
    iterations: int,
    seed: int,
    marks: int = 1,
    start: Weights | None = None,
) -> Iterator[tuple[int, Weights]]:
    """Runs minibatch SGD, and yields (iteration, weights) up to `marks` times, more often early in the run.

    The last yield is for the final iteration, even if the run diverges earlier. The weights are updated in place, so
    use them before asking for the next ones.
    """
    rng = np.random.default_rng(seed)
    weights = [part.astype(X.dtype) for part in start or initial(recipe, X.shape[1], rng)]
    velocities, waiting = [np.zeros_like(part) for part in weights], np.zeros(0, int)
    shown = {max(round(iterations * (i / marks) ** 2), 1) for i in range(1, marks + 1)}
    for iteration in range(1, iterations + 1):
        waiting = waiting if len(waiting) else rng.permutation(len(y))
        rows, waiting = waiting[: recipe.batch], waiting[recipe.batch :]
        mask: Array = 1
        if recipe.dropout:
            mask = (rng.random((recipe.units, len(rows))) >= recipe.dropout).astype(X.dtype) / (
                1 - recipe.dropout
            )
        rate = recipe.rate * RULES[recipe.rule]((iteration - 1) / iterations)
        # Overflow warnings are silenced, because tuning also tries learning rates at which SGD diverges.
        with np.errstate(all="ignore"):
            steps = gradient(recipe, weights, X[rows], y[rows], loss, mask)
            for weight, velocity, step in zip(weights, velocities, steps, strict=True):
                step *= -rate
                velocity *= recipe.momentum
                velocity += step
                weight += recipe.momentum * velocity + step  # This is Nesterov's momentum update.
        if iteration in shown:
            yield iteration, weights
        if not np.isfinite(weights[3]).all():
            yield iterations, weights
            return


@np.errstate(all="ignore")
def predict(recipe: Recipe, weights: Weights, X: Array) -> Array:
    return forward(recipe, weights, X)[2][0]
