"""Squares without the products of a feature with itself, as in a factorization machine.

For a feature of 0 and 1, such a product is only a linear term. Left in, it would make every rare category look like a
good neuron. So the solver's square is (v·x)² less the part of each vⱼ² xⱼ² that is linear in xⱼ. The model is the same
kind of network, since that part joins its linear weights. All networks here are on x - mean.
"""

from dataclasses import dataclass

from dpoly.blocks.compact import strips
from dpoly.linalg.krylov import Floats
from dpoly.models.network import Network


@dataclass(frozen=True)
class SelfTerms:
    """`slopes` is each feature's coefficient in the regression of its centred square on it."""

    slopes: Floats

    def linear_parts(self, squares: Floats) -> Floats:
        return squares**2 * self.slopes

    def add(self, network: Network, sign: int) -> None:
        """Adds `sign` times the squares' linear parts to the linear weights, in place."""
        linear, squares, _ = network.split(network.layer)
        weights = (sign * network.outputs[: len(squares)].T).astype(linear.dtype)
        for strip in strips(len(self.slopes)):
            linear[:, strip] += weights @ squares[:, strip] ** 2 * self.slopes[strip]

    def correct_gradient(self, gradient: Network, network: Network) -> None:
        """In place, from the gradient for whole squares to that for squares without their linear parts."""
        (in_linear, in_squares, _), squares = gradient.split(gradient.layer), network.split(network.layer)[1]
        for strip in strips(len(self.slopes)):
            gradient.outputs[: len(squares)] -= (
                squares[:, strip] ** 2 @ (in_linear[:, strip] * self.slopes[strip]).T
            )
        self.correct_products(in_squares, in_linear, squares, 2 * network.outputs[: len(squares)])

    def correct_products(self, products: Floats, in_linear: Floats, vectors: Floats, outputs: Floats) -> None:
        """In place, takes the linear parts' diagonal matrix out of each product (Σₖ aₖ Mₖ) v."""
        outputs = outputs.astype(products.dtype)
        for strip in strips(len(self.slopes)):
            products[:, strip] -= outputs @ (in_linear[:, strip] * self.slopes[strip]) * vectors[:, strip]
