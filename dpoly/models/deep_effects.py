"""The effects and the exact explanations of a model with product layers."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dpoly.linalg.krylov import Floats
from dpoly.models.deep import Deep
from dpoly.models.effects import Decomposition
from dpoly.models.network import Array
from dpoly.models.products import Stack
from dpoly.models.sampled_effects import SAMPLE_ROWS, Sampled

# With more numeric features than this and no curves, importances are estimated from the function's
# gradient. Each feature then matters so little that the function is nearly linear in it.
MANY_NUMBERS = 256


@dataclass(frozen=True)
class DeepDecomposition(Sampled):
    """The effects of a model with product layers, which are estimated by sampling, and its exact explanations."""

    polynomial: Deep

    @cached_property
    def shallow(self) -> Decomposition:
        return Decomposition(self.polynomial.shallow, self.encoding, self.ranges)

    @property
    def has_many_numbers(self) -> bool:
        return self.is_plain and len(self.polynomial.center) > MANY_NUMBERS

    def _function(self, projections: Floats) -> Floats:
        """Evaluate the function in float32, which is twice as fast. Its rounding is far below the sampling error."""
        return self.polynomial.of_projections(projections, np.float32)

    def variances(self) -> Floats:
        """For each input, the variance of all terms that involve it, summed over the outputs.

        With many numeric features and no curves, it is estimated as the feature's variance times the mean
        squared derivative of the function with respect to that feature.
        """
        if not self.has_many_numbers:
            return super().variances()
        layer = self.polynomial.layer * self.polynomial.deviation
        sizes, axes = np.linalg.eigh(layer @ layer.T)
        noise = np.random.default_rng(0).standard_normal((len(layer), SAMPLE_ROWS))
        own, *others = self.polynomial.split(axes * np.sqrt(np.maximum(sizes, 0)) @ noise)
        network, moments = self.polynomial.network, np.zeros((len(layer), len(layer)))
        of_stacks = []
        for stack, projections in zip(self.polynomial.stacks, others, strict=True):
            is_free = stack.raw(projections.T) == stack.unlimited(projections.T)
            of_stacks.append(stack.slopes(projections.T) * is_free.T[..., None])
        for k, unit in enumerate(np.eye(network.n_outputs)):
            of_network = network.backpropagate(own, unit[:, None], network.outputs[:, [k]])
            slopes = np.vstack([self.polynomial.weight * of_network, *(each[k].T for each in of_stacks)])
            moments += slopes @ slopes.T / SAMPLE_ROWS
        return np.maximum(np.sum(layer * (moments @ layer), axis=0), 0)

    def explain(self, X: Array) -> Floats:
        """Return each source column's contribution to the raw prediction, and last the baseline.

        The shape is (rows, source columns + 1, outputs), and the sum over axis 1 is the raw prediction.
        GECO's network is split by `Decomposition.explain`, and the stacks of product layers by `stack_parts`.
        """
        if self.is_plain and not self.schema.has_vectors:
            return self.shallow.explain(X) + self.stack_parts(X)
        parts = self.stack_parts(X)
        by_column = self.by_column(parts[:, :-1].swapaxes(0, 1)).swapaxes(0, 1)
        return self.shallow.explain(X) + np.hstack([by_column, parts[:, -1:]])

    def stack_parts(self, X: Array) -> Floats:
        """Split the stacks' outputs among the inputs, by integrated gradients from the mean features.

        The shape is (rows, inputs + 1, outputs), and the last entry is the stacks' value at the mean. Where a
        stack's output is clipped, all its contributions are scaled by one factor so that they sum to the
        clipped value.
        """
        function, count = self.polynomial, len(self.owners)
        step = max(
            2**21 // (function.n_outputs * (count + max(len(each.layer) for each in function.stacks))), 1
        )
        tiles = []
        for start in range(0, max(X.shape[0], 1), step):
            features = self.features(X[start : start + step])
            tiles.append(sum(self._parts_of(stack, features) for stack in function.stacks))
        return np.concatenate(tiles)

    @np.errstate(over="ignore", invalid="ignore")
    def _parts_of(self, stack: Stack, features: Array) -> Floats:
        projections = self.projected(features, stack.layer, slice(None)).T
        slopes, origin = stack.mean_slopes(projections), np.zeros((1, len(stack.layer)))
        if self.is_plain:
            dense = features.toarray() if hasattr(features, "indptr") else features
            parts = (slopes @ stack.layer * (dense - self.polynomial.center)).transpose(1, 2, 0)
        else:
            each_input = (self.projected(features, stack.layer, span) for span in self.spans)
            parts = np.stack([np.einsum("knp,pn->nk", slopes, own) for own in each_input], axis=1)
        base, parts = stack.raw(origin), np.nan_to_num(parts, posinf=0, neginf=0)
        raw = stack.raw(projections)
        wanted, total = raw - base, parts.sum(axis=1)
        is_limited = (raw != stack.unlimited(projections)) | (base != stack.unlimited(origin))
        parts *= np.divide(wanted, total, out=np.ones_like(total), where=is_limited & (total != 0))[:, None]
        # Any difference that rounding or an overflow has left is added to the baseline, so that the
        # contributions sum exactly to the stack's output.
        return np.hstack([parts, (base + wanted - parts.sum(axis=1))[:, None]])
