"""The greedy step: find the units along which the loss falls fastest."""

from dataclasses import dataclass

import numpy as np

from dpoly.geco.problem import Problem, Slopes
from dpoly.geco.settings import Settings
from dpoly.geco.steps import tensor
from dpoly.linalg.krylov import Floats, block_krylov, lanczos_each, leading_pairs, unit_rows
from dpoly.models.network import Network

KRYLOV_DEPTH = 4
EXACT_WORK = 1e9  # rows x features², up to which one wide round is better than several narrow ones
STARTS = 16
ALIKE = 0.9  # the correlation at which two starts have found the same unit


@dataclass(frozen=True)
class Candidates:
    """Units with factors and output weights of length 1, pointing downhill.

    Adding s times unit j changes the mean `loss` by about -s * scores[j]. `gram` is mean h (1, φ)(1, φ)ᵀ.
    """

    units: Network
    scores: Floats
    gram: Floats
    loss: float

    @property
    def leading(self) -> float:
        return float(self.scores.max(initial=0.0))

    def best(self, count: int, above: float) -> "Candidates":
        """Up to `count` different units, each with a score above the given one."""
        deviations = np.sqrt(np.maximum(np.diag(self.gram)[1:], 1e-300))
        alike = np.abs(self.gram[1:, 1:] / np.outer(deviations, deviations) * self._overlap()) > ALIKE
        _, squares, _ = self.units.split(self.units.layer)
        k = self.units.n_squares  # uncentred squares all correlate, so they are compared by their vectors
        alike[:k, :k] = np.abs((squares @ squares.T) ** 2 * self._overlap()[:k, :k]) > ALIKE
        chosen = np.zeros(len(self.scores), bool)
        for j in np.argsort(-self.scores, kind="stable"):
            chosen[j] = self.scores[j] > above and chosen.sum() < count and not alike[j, chosen].any()
        with_one = np.concatenate([[True], chosen])
        gram = self.gram[np.ix_(with_one, with_one)]
        return Candidates(self.units.keep(chosen), self.scores[chosen], gram, self.loss)

    def hessian(self) -> tuple[Floats, Floats]:
        """The loss's curvature in the units' weights once they are centred, and their means."""
        means = self.gram[0, 1:] / self.gram[0, 0]
        return (self.gram[1:, 1:] - np.outer(means, self.gram[0, 1:])) * self._overlap(), means

    def _overlap(self) -> Floats:
        return self.units.outputs @ self.units.outputs.T


def find_candidates(
    problem: Problem,
    network: Network,
    settings: Settings,
    count: int,
    rng: np.random.Generator,
    cycles: int = 2,
) -> Candidates:
    """About `count` squares, and at depth 3 as many cubes. `cycles` is for several outputs."""
    slopes, K, width = Slopes(problem, network), network.n_outputs, network.layer.shape[1]
    live = problem.whitening.gain > 0 if problem.whitening.gain.any() else np.ones(width, bool)

    def draw(m: int) -> tuple[Floats, Floats]:
        return rng.standard_normal((m, width)) * live, unit_rows(rng.standard_normal((m, K)))

    def aim(factors: Floats) -> Floats:
        blank = np.ones((factors.shape[1], K))
        return blank if K == 1 else unit_rows(slopes.score(Network.of_units(factors, blank))[0])

    if K == 1:
        vectors = eigenvectors(slopes, draw(min(count, width))[0], settings.eigensolver)
        units = Network.of_units(vectors[None], np.ones((len(vectors), 1)))
    else:
        units = _shared_squares(slopes, aim, *draw(max(count, STARTS)), cycles)
    if settings.depth == 3 and settings.tensor_step == "paper":
        units += Network.of_units(
            *tensor.figure_1(slopes.contract, draw, width, settings.tau, settings.delta, count)
        )
    elif settings.depth == 3:
        starts = np.stack([draw(max(count, STARTS))[0] for _ in range(3)])
        units += Network.of_units(*tensor.alternating(slopes.contract, aim, starts))
    scores, gram, loss = slopes.score(units)
    downhill = Network(units.intercept, units.layer, -unit_rows(scores), units.n_squares)
    return Candidates(downhill, np.linalg.norm(scores, axis=1), gram, loss)


def eigenvectors(slopes: Slopes, start: Floats, method: str) -> Floats:
    """The leading eigenvectors of M = mean g z zᵀ, as many as `start` has rows."""
    problem, width = slopes.problem, start.shape[1]
    if method == "power":
        return block_krylov(slopes.times, start, depth=1, cycles=100, tol=0.02)[1]
    cheap = width <= KRYLOV_DEPTH * len(start) or problem.n_rows * width**2 <= EXACT_WORK and width <= 512
    if method == "auto" and problem.summary.narrow and cheap:
        return leading_pairs(slopes.times(np.eye(width)), len(start))[1]
    depth = 2 * KRYLOV_DEPTH if len(start) < 4 else KRYLOV_DEPTH if len(start) < 16 else KRYLOV_DEPTH - 1
    return block_krylov(slopes.times, start, depth)[1]


def _shared_squares(
    slopes: Slopes, aim: tensor.Aim, vectors: Floats, outputs: Floats, cycles: int
) -> Network:
    """With several outputs, alternate: the leading eigenvector of Σ aₖ Mₖ, then the best a for it.

    Left alone, most starts would end at the same few units. So each vector is made orthogonal to the
    stronger ones of its batch, a batch being as many as the width allows.
    """
    count, width = vectors.shape
    for cycle in range(cycles):
        fixed = aim(vectors[None]) if cycle else outputs
        values, vectors = lanczos_each(lambda v, a=fixed: slopes.contract(v[None], a), vectors, 3)  # type: ignore[misc]
        vectors = vectors[np.argsort(-np.abs(values), kind="stable")]
        size = max(width // 2, 1)
        vectors = np.vstack([np.linalg.qr(vectors[i : i + size].T)[0].T for i in range(0, count, size)])
    return Network.of_units(vectors[None], outputs)
