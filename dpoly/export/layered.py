"""Polynomial networks as the GECO paper defines them: only affine maps, with element-wise squares between them.

Every layer is built from one identity of the paper's Lemma 1, ab = ((a + b)/2)² - ((a - b)/2)². With b = 1
the identity carries a value unchanged through a layer, and with b = a it needs only a single square.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from dpoly.errors import DpolyError
from dpoly.export.graph import Graph
from dpoly.files import Location, check_target
from dpoly.linalg.krylov import Floats
from dpoly.models.deep import Deep
from dpoly.models.polynomial import Polynomial
from dpoly.models.products import Stack

# A sparse matrix of shape (m, n + 1) that holds m affine functions ("forms") of a layer's n values. The last
# column holds their constant terms.
Forms = Any


@dataclass(frozen=True)
class LayeredNetwork:
    """A polynomial network that consists only of affine maps with element-wise squares between them.

    It computes `maps[-1](… (maps[1]((maps[0](x - center))²))² …)`, which takes only additions and
    multiplications, as encrypted inference requires. An estimator's `to_layered` and `dpoly.from_sigmoid`
    return one. Call it on an array to evaluate it.

    Attributes
    ----------
    center : ndarray of shape (n_features,)
        The vector that is subtracted from the input before the first map.
    maps : tuple of scipy.sparse.csr_array
        The affine maps, each of shape (outputs, inputs + 1), with the bias in the last column.
    names : list of str or None
        The names of the features, by which the columns of a frame are matched, or None if they have none.
    depth : int
        The number of affine maps.
    size : int
        The total number of squares in all layers.

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from dpoly import GECORegressor
    >>> X, y = make_friedman1(200, 5, random_state=0)
    >>> network = GECORegressor(curves=False, layers=0).fit(X, y).to_layered()
    >>> network.depth, network(X).shape
    (2, (200, 1))
    """

    center: Floats
    maps: tuple[Forms, ...]
    names: list[str] | None = None  # A frame's columns are matched by these names.

    @property
    def depth(self) -> int:
        """The number of affine maps, which is one more than the number of layers of squares."""
        return len(self.maps)

    @property
    def size(self) -> int:
        """The total number of squares in all layers."""
        return sum(each.shape[0] for each in self.maps[:-1])

    def __call__(self, X: Any) -> Floats:
        """Evaluate the network.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)
            The encoded features, without missing values: a category is its one-hot features, and a date is its
            five parts. A frame that has all of `names` is matched by them.

        Returns
        -------
        ndarray of shape (n_rows, n_outputs)
            The raw predictions. With two classes there is one output, which is positive for the second class.
        """
        if self.names and set(self.names) <= set(getattr(X, "columns", ())):
            X = X[self.names]
        X, tiles = np.asarray(X, dtype=float), []
        if X.shape[1:] != self.center.shape:
            raise DpolyError(
                f"X must be a matrix of rows x {len(self.center)} features, and has the shape {X.shape}."
            )
        step = max(2**21 // max(each.shape[1] for each in self.maps), 1)
        for start in range(0, max(len(X), 1), step):
            values = (X[start : start + step] - self.center).T
            for i, each in enumerate(self.maps):
                values = each @ np.vstack([values**2 if i else values, np.ones(values.shape[1])])
            tiles.append(values.T)
        return np.vstack(tiles)

    def to_onnx(
        self,
        path: Location,
        *,
        dtype: str = "float64",
        metadata: dict[str, Any] | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write the network as an ONNX graph that has only the operators Sub, MatMul, Add and Mul.

        The graph has opset 13, the input `X` of shape (rows, features), and the output `output` of shape (rows,
        outputs). This needs the `onnx` extra.

        Parameters
        ----------
        path : str or path-like
            The file or URL to write.
        dtype : {"float64", "float32"}, default="float64"
            The precision in which the graph computes.
        metadata : dict, default=None
            Entries for the file's metadata. Each value is stored as JSON.
        overwrite : bool, default=False
            Whether to replace an existing file. Otherwise an existing file raises `DpolyError`.
        """
        graph = Graph(dtype)
        check_target(path, overwrite)
        graph.check_size(sum(np.prod(each.shape) for each in self.maps))
        # The centre is rounded to `dtype`. The rounding error is compensated in the bias of the first map.
        rounding = self.center.astype(dtype) - self.center
        value = graph("Sub", graph.input("X", dtype, len(self.center)), self.center)
        for i, each in enumerate(self.maps):
            weights, bias = each[:, :-1].toarray().T, each[:, [-1]].toarray()[:, 0]
            value = graph("MatMul", graph("Mul", value, value) if i else value, weights)
            value = graph("Add", value, bias if i else bias + rounding @ weights)
        graph.output(value, "output", dtype, self.maps[-1].shape[0])
        graph.save(path, metadata or {}, overwrite)


class Builder:
    """Builds a `LayeredNetwork` one layer at a time.

    Its methods take and return `Forms`, which are affine functions of the latest layer's values. Adding a
    layer with `multiply` makes all earlier forms invalid, so a form that is still needed must be passed
    through that call, multiplied by 1.
    """

    def __init__(self, center: Floats) -> None:
        self._center, self._maps = center, list[Forms]()
        self._width = len(center)

    def affine(self, weights: Any, bias: Any = 0.0, of: Forms | None = None) -> Forms:
        """Return the forms `weights @ of + bias`. Without `of`, the weights apply to the latest layer's values."""
        of = scipy.sparse.eye_array(self._width, self._width + 1) if of is None else of
        weights = scipy.sparse.csr_array(weights)
        return weights @ of + self.constant(np.broadcast_to(bias, weights.shape[:1]))

    def constant(self, values: Any) -> Forms:
        """Return forms that are constant, with one of `values` each."""
        places = np.arange(len(values)), np.full(len(values), self._width)
        return scipy.sparse.csr_array((np.asarray(values, float), places), (len(values), self._width + 1))

    def stack(self, *forms: Forms) -> Forms:
        return scipy.sparse.vstack(forms, format="csr")

    def multiply(self, *pairs: tuple[Forms, Forms | None]) -> list[Forms]:
        """Add one layer, and return the element-wise products of each pair of forms. A second factor of None means 1.

        The products are most accurate if both factors have about the same magnitude.
        """
        left = self.stack(*(a for a, _ in pairs))
        right = self.stack(*(self.constant(np.ones(a.shape[0])) if b is None else b for a, b in pairs))
        halves = self.stack(left + right, left - right) / 2
        needed = np.flatnonzero(abs(halves).sum(axis=1))
        self._maps.append(halves[needed])
        self._width, identity = len(needed), scipy.sparse.eye_array(left.shape[0])
        products = self.affine(scipy.sparse.hstack([identity, -identity], format="csr")[:, needed])
        edges = np.cumsum([0, *(a.shape[0] for a, _ in pairs)])
        return [products[start:stop] for start, stop in zip(edges, edges[1:], strict=False)]

    def finish(self, outputs: Forms) -> LayeredNetwork:
        """Return the network whose outputs are these forms of the last layer."""
        return LayeredNetwork(self._center, (*self._maps, scipy.sparse.csr_array(outputs)))


def layered(function: Polynomial) -> LayeredNetwork:
    """Convert a fitted function to a `LayeredNetwork` that computes the same polynomial.

    The result has depth 2 for a network of squares, depth 3 with cubes, and depth L + 1 with L product
    layers. The clipping of the product layers' outputs is not a polynomial, so it is left out, with a
    warning.
    """
    stacks = function.stacks if isinstance(function, Deep) else ()
    if stacks:
        warnings.warn(
            "The layered form lacks the limits on the outputs of this model's product layers, so on unusual rows it "
            "may be far from the prediction. A model that is trained with layers=0 or --layers 0 needs none.",
            stacklevel=1,
        )
    parts = [_of_network(function.shallow), *(_of_stack(stack, function.center) for stack in stacks)]
    return _summed(parts) if stacks else parts[0]


def _of_stack(stack: Stack, center: Floats) -> LayeredNetwork:
    """Convert one stack of product layers to a `LayeredNetwork`, without the clipping of its outputs."""
    builder, scales = Builder(center), np.abs(stack.limits).max(axis=0) + 1e-300
    h = builder.affine(stack.layer[: stack.width], stack.bias[: stack.width])
    linear = builder.affine(stack.layer[stack.width :] / scales[:, None], stack.bias[stack.width :] / scales)
    for first, second in stack.factors.astype(np.float64):
        pair = builder.affine(first.T, of=h), builder.affine(second.T, of=h)
        h, products, linear = builder.multiply((h, None), pair, (linear, None))
        h = h + products
    return builder.finish(builder.affine(stack.outputs.T, of=h) + builder.affine(np.diag(scales), of=linear))


def _summed(parts: Sequence[LayeredNetwork]) -> LayeredNetwork:
    """Return the network whose output is the sum of the outputs of `parts`, which run side by side.

    A shallower part gets extra layers that carry its outputs unchanged, so that all parts have the same
    depth.
    """
    depth, columns = max(part.depth for part in parts), []
    for part in parts:
        maps = list(part.maps)
        while len(maps) < depth:
            scales = scipy.sparse.linalg.norm(maps[-1], axis=1) + 1e-300
            builder = Builder(np.zeros(maps[-1].shape[1] - 1))
            (carried,) = builder.multiply((builder.affine(np.diag(1 / scales), of=maps[-1]), None))
            maps[-1:] = builder.finish(builder.affine(np.diag(scales), of=carried)).maps
        columns.append(maps)
    first, *middle, last = zip(*columns, strict=True)
    joined = [scipy.sparse.vstack(first)]
    for each in middle:
        weights = scipy.sparse.block_diag([own[:, :-1] for own in each])
        joined.append(scipy.sparse.hstack([weights, scipy.sparse.vstack([own[:, [-1]] for own in each])]))
    joined.append(scipy.sparse.hstack([*(own[:, :-1] for own in last), sum(own[:, [-1]] for own in last)]))
    return LayeredNetwork(parts[0].center, tuple(map(scipy.sparse.csr_array, joined)))


def _of_network(function: Polynomial) -> LayeredNetwork:
    """Convert a network of squares and cubes, without product layers, to a `LayeredNetwork`."""
    network, builder = function.network, Builder(function.center)
    # Each projection is divided by its typical magnitude, estimated from the features' standard deviations.
    # That brings every value near 1, where the product identity is accurate even in float32.
    sizes = np.linalg.norm(network.layer * function.deviation, axis=1)
    sizes[sizes == 0] = 1.0
    rows = network.split(network.layer / sizes[:, None])
    linear, squares, *factors = (builder.affine(weights) for weights in (rows[0], rows[1], *rows[2]))
    outputs = (network.outputs * network.activations(sizes[:, None])).T
    k, scales = network.n_squares, np.diag(sizes[: network.n_outputs])

    linear, squares, pairs, third = builder.multiply(
        (linear, None), (squares, squares), (factors[0], factors[1]), (factors[2], None)
    )
    quadratic = builder.affine(scales, of=linear) + builder.affine(outputs[:, :k], of=squares)
    if not network.n_cubes:
        return builder.finish(quadratic + builder.constant(network.intercept))
    scale = np.diag(scales) + np.linalg.norm(outputs[:, :k], axis=1)
    quadratic, cubes = builder.multiply(
        (builder.affine(np.diag(1 / scale), of=quadratic), None), (pairs, third)
    )
    return builder.finish(
        builder.affine(np.diag(scale), network.intercept, quadratic)
        + builder.affine(outputs[:, k:], of=cubes)
    )
