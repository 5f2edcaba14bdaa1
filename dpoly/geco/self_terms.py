"""Removes from each square the products of a feature with itself, as a factorization machine does.

For a feature that is 0 or 1, xⱼ² equals xⱼ, so such a product is only a linear term. If it stayed in, every
rare category would look like a good neuron. The solver's square is therefore (v·x)² minus the part of each
vⱼ² xⱼ² that is linear in xⱼ. The saved model is still an ordinary network, because that part is folded into
its linear weights. All networks in this module take x - mean as their input.
"""

from dataclasses import dataclass

from dpoly.blocks.compact import strips
from dpoly.linalg.krylov import Floats
from dpoly.models.network import Network


@dataclass(frozen=True)
class SelfTerms:
    """The linear part of each feature's square. `slopes[j]` is the regression slope of (xⱼ - mean)² on xⱼ."""

    slopes: Floats

    def linear_parts(self, squares: Floats) -> Floats:
        """For each square with the vector v, the weights vⱼ² slopes[j] of the linear term that is removed from it."""
        return squares**2 * self.slopes

    def add(self, network: Network, sign: int) -> None:
        """Adds `sign` times the squares' linear parts to the linear weights, in place."""
        linear, squares, _ = network.split(network.layer)
        weights = (sign * network.outputs[: len(squares)].T).astype(linear.dtype)
        for strip in strips(len(self.slopes)):
            linear[:, strip] += weights @ squares[:, strip] ** 2 * self.slopes[strip]

    def correct_gradient(self, gradient: Network, network: Network) -> None:
        """Converts, in place, the gradient for ordinary squares into that for squares without their linear parts."""
        (in_linear, in_squares, _), squares = gradient.split(gradient.layer), network.split(network.layer)[1]
        for strip in strips(len(self.slopes)):
            gradient.outputs[: len(squares)] -= (
                squares[:, strip] ** 2 @ (in_linear[:, strip] * self.slopes[strip]).T
            )
        self.correct_products(in_squares, in_linear, squares, 2 * network.outputs[: len(squares)])

    def correct_products(self, products: Floats, in_linear: Floats, vectors: Floats, outputs: Floats) -> None:
        """Removes, in place, the squares' linear parts from the matrix-vector products (Σₖ aₖ Mₖ) v in `products`.

        Mₖ is mean gₖ x xᵀ for output k, a is a row of `outputs`, and v is a row of `vectors`. The linear
        parts contribute the diagonal matrix `in_linear[k] * slopes` to Mₖ, where `in_linear` is the loss's
        gradient with respect to the linear weights.
        """
        outputs = outputs.astype(products.dtype)
        for strip in strips(len(self.slopes)):
            products[:, strip] -= outputs @ (in_linear[:, strip] * self.slopes[strip]) * vectors[:, strip]
