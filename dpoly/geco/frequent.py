"""A sample of sparse count data that keeps only the most frequent features.

A sample says almost nothing about a feature that occurs in it once or twice. Dropping such features makes the
weight matrices small, so that the driver's linear algebra does not take most of a trial's time.
"""

from dataclasses import dataclass, replace

import numpy as np

from dpoly.blocks.compact import Indices
from dpoly.engine.protocol import Engine
from dpoly.geco.problem import Problem
from dpoly.geco.self_terms import SelfTerms
from dpoly.linalg.joint_whitening import JointWhitening
from dpoly.models.network import Network


@dataclass(frozen=True)
class Frequent:
    """A sample on the driver: `engine` holds a `fraction` of the rows, with only the features numbered `columns`."""

    engine: Engine
    columns: Indices
    fraction: float

    def problem(self, whole: Problem) -> Problem:
        """The problem `whole`, restricted to this sample's engine and features."""
        summary, own = whole.summary, self.columns
        assert isinstance(whole.whitening, JointWhitening) and whole.self_terms is not None
        return replace(
            whole,
            engine=self.engine,
            summary=replace(summary, mean=summary.mean[own], low=summary.low[own], high=summary.high[own]),
            whitening=whole.whitening.of_columns(own),
            self_terms=SelfTerms(whole.self_terms.slopes[own]),
            ridge_weights=whole.ridge_weights[own] if isinstance(whole.ridge_weights, np.ndarray) else 1.0,
            frequent=None,
        )

    def narrowed(self, network: Network) -> Network:
        """The network with only the weights of this sample's features."""
        return replace(network, layer=network.layer.take(self.columns, axis=1))

    def widened(self, network: Network, before: Network) -> Network:
        """The inverse of `narrowed`: the network with weights for all features.

        The weights of the dropped features are copied from the network `before` for as many weight vectors as
        it has, and are 0 in any further vectors.
        """
        layer = np.zeros((len(network.layer), before.layer.shape[1]), network.layer.dtype)
        layer[: len(before.layer)] = before.layer
        layer[:, self.columns] = network.layer
        return replace(network, layer=layer)


def frequent_columns(problem: Problem, count: int) -> Indices:
    """The indices of the features to keep in a `Frequent` sample.

    They are the `count` most frequent sparse counts, all features that are not counts, and each curve's most
    common level.
    """
    counts = problem.whitening.counts
    assert counts is not None
    kept = ~counts.counted
    kept[np.argsort(-counts.frequencies * counts.counted, kind="stable")[:count]] = True
    kept[getattr(problem.whitening, "common", [])] = True
    return np.flatnonzero(kept).astype(np.int32)
