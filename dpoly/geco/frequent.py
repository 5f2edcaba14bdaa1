"""A sample of sparse counts with only its most frequent features.

A sample says next to nothing of a feature that it meets once or twice. Without those, the driver's algebra is that of a
narrow problem, and no longer takes most of a trial's time.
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
    """`engine` holds the rows whose key is below `fraction`, with only these `columns` of the features."""

    engine: Engine
    columns: Indices
    fraction: float

    def problem(self, whole: Problem) -> Problem:
        """The same problem on its own features."""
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
        return replace(network, layer=network.layer.take(self.columns, axis=1))

    def widened(self, network: Network, before: Network) -> Network:
        """A narrowed network on all features. Its first rows get their other weights from the network `before`."""
        layer = np.zeros((len(network.layer), before.layer.shape[1]), network.layer.dtype)
        layer[: len(before.layer)] = before.layer
        layer[:, self.columns] = network.layer
        return replace(network, layer=layer)


def frequent_columns(problem: Problem, count: int) -> Indices:
    """All features that are no counts, any common levels of curves, and the `count` most frequent of the others."""
    counts = problem.whitening.counts
    assert counts is not None
    kept = ~counts.counted
    kept[np.argsort(-counts.frequencies * counts.counted, kind="stable")[:count]] = True
    kept[getattr(problem.whitening, "common", [])] = True
    return np.flatnonzero(kept).astype(np.int32)
