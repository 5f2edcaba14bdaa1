"""GECO's greedy step: finds the new units along which the loss falls fastest.

Let g be the loss's derivative at each row. Adding ε (v·z)² to the network changes the mean loss by about ε
vᵀMv, where M = mean g z zᵀ. So the best new squares are the eigenvectors of M whose eigenvalues are largest
in absolute value. `tensor.py` does the same for cubes.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dpoly.geco import plan
from dpoly.geco.problem import Problem, Slopes
from dpoly.geco.settings import Settings
from dpoly.geco.steps import tensor
from dpoly.geco.steps.selection import best_weights
from dpoly.linalg.krylov import Floats, block_krylov, extend_basis, lanczos_each, leading_pairs, unit_rows
from dpoly.models.network import Network


@dataclass(frozen=True)
class Candidates:
    """Scored candidate units. Their vectors and their output weights have length 1.

    scores: adding s times unit j lowers the mean `loss` by about s * scores[j]. A new unit's output weights
        point against the gradient, so its score is not negative.
    gram: mean h (1, φ)(1, φ)ᵀ, for the loss's curvature h and the units' activations φ.
    strengths: each unit's current weight in the network, which is 0 for a new unit.
    """

    units: Network
    scores: Floats
    gram: Floats
    loss: float
    strengths: Floats

    @property
    def leading(self) -> float:
        """The highest score of any new unit. For squares and one output, this estimates the largest
        |eigenvalue| of M.
        """
        return float(self.scores[self.strengths == 0].max(initial=0.0))

    def hessian(self) -> tuple[Floats, Floats]:
        """The loss's Hessian in the units' weights, with the activations centred, and the activations' means."""
        means = self.gram[0, 1:] / self.gram[0, 0]
        centred = (self.gram[1:, 1:] - np.outer(means, self.gram[0, 1:])) * (
            self.units.outputs @ self.units.outputs.T
        )
        guard = 1e-3 * np.abs(np.diag(centred)) + 1e-6 * np.diag(self.gram)[1:] + 1e-300
        return centred + np.diag(guard), means


def find_candidates(
    problem: Problem,
    network: Network,
    settings: Settings,
    count: int,
    rng: np.random.Generator,
    with_present: bool = False,
) -> Candidates:
    """Finds about `count` new units of each degree that the penalty allows, and scores them.

    With `with_present`, the network's own units are scored and included too.
    """
    slopes, K, width = Slopes(problem, network), network.n_outputs, network.layer.shape[1]
    starts = max(count, plan.block_size(settings.neurons, width))

    def draw(m: int) -> tuple[Floats, Floats]:
        """m random starting vectors, and m random output directions of length 1."""
        vectors = problem.whitening.random_vectors(rng, m).astype(problem.precision, copy=False)
        return vectors, unit_rows(rng.standard_normal((m, K)))

    def aim(factors: Floats) -> Floats:
        """The output direction along which the loss changes fastest, for each unit with these factors."""
        blank = np.ones((factors.shape[1], K))
        return blank if K == 1 else unit_rows(slopes.score(Network.of_units(factors, blank))[0])

    units = Network.zero(K, width, problem.precision)
    if np.isfinite(problem.penalty.squares) and problem.constraints:
        groups = problem.constraints.masks(problem.constraints.groups)
        vectors = _within_groups(slopes, groups, draw(len(groups) * max(count // len(groups), 2))[0])
        units += Network.of_units(vectors[None], np.ones((len(vectors), 1)))
    elif np.isfinite(problem.penalty.squares) and K == 1:
        vectors = eigenvectors(slopes, draw(min(count, width))[0], settings.eigensolver)
        units += Network.of_units(vectors[None], np.ones((len(vectors), 1)))
    elif np.isfinite(problem.penalty.squares):
        units += _shared_squares(slopes, *draw(starts))
    if np.isfinite(problem.penalty.cubes) and settings.tensor_step == "paper":
        units += Network.of_units(
            *tensor.figure_1(slopes.contract, draw, width, settings.tau, settings.delta, count)
        )
    elif np.isfinite(problem.penalty.cubes):
        factors = np.stack([draw(starts)[0] for _ in range(3)])
        units += Network.of_units(*tensor.alternating(slopes.contract, aim, factors, plan.KRYLOV_DEPTH))

    units = units.scaled(0.0)
    if with_present:
        units += network.without_affine().normalized()
    strengths = np.linalg.norm(units.outputs, axis=1)
    gradients, gram, loss = slopes.score(units)
    directions = unit_rows(np.where(strengths[:, None] > 0, units.outputs, -gradients))
    scores = -np.einsum("ij,ij->i", gradients, directions)
    return Candidates(replace(units, outputs=directions), scores, gram, loss, strengths)


def gain_on_other_rows(problem: Problem, network: Network, found: Candidates) -> float:
    """The predicted decrease of the loss on the problem's rows from adding candidates that were found on other rows.

    The candidates get their best weights under a quadratic model of the loss, without a penalty.
    """
    gradients, gram, _ = Slopes(problem, network).score(found.units)
    scores = -np.vecdot(gradients, found.units.outputs)
    return float(best_weights(replace(found, gram=gram).hessian()[0], scores, scores > 0) @ scores / 2)


def eigenvectors(slopes: Slopes, start: Floats, method: str) -> Floats:
    """The leading eigenvectors of M = mean g z zᵀ, as many as `start` has rows."""
    problem, (count, width) = slopes.problem, start.shape
    if method == "power":
        # Power iteration is the paper's method. It runs until the residual is at most 2% of the eigenvalue.
        return block_krylov(slopes.times, start, depth=1, cycles=100, tol=0.02)[1]
    depth = plan.KRYLOV_DEPTH * (2 if count < plan.KRYLOV_DEPTH else 1)
    cheap = width <= depth * count or plan.matrix_work(problem.n_rows, width) <= depth * plan.ROUND_WORK
    if method == "auto" and problem.summary.narrow and cheap:
        return leading_pairs(slopes.times(np.eye(width)), count)[1]
    return block_krylov(slopes.times, start, depth)[1]


def _within_groups(slopes: Slopes, masks: Any, start: Floats) -> Floats:
    """The leading eigenvectors of M restricted to each mask's coordinates.

    The `start` vectors are divided equally among the masks. Each mask builds its own Krylov space and takes
    its Ritz vectors. All masks share the same passes over the data, so this takes no more passes than one
    search.
    """
    count, width = len(start) // len(masks), start.shape[1]
    bases, images = ([np.zeros((0, width), start.dtype)] * len(masks) for _ in range(2))
    fresh = np.split(start * np.repeat(masks, count, axis=0), len(masks))
    for _ in range(plan.KRYLOV_DEPTH):
        added = [extend_basis(basis, vectors) for basis, vectors in zip(bases, fresh, strict=True)]
        if not (sizes := np.cumsum(list(map(len, added))))[-1]:
            break
        fresh = [
            own * mask
            for own, mask in zip(np.split(slopes.times(np.vstack(added)), sizes), masks, strict=False)
        ]
        bases, images = (
            [np.vstack(pair) for pair in zip(*both, strict=True)]
            for both in ((bases, added), (images, fresh))
        )
    pairs = (pair for pair in zip(bases, images, strict=True) if len(pair[0]))
    found = [leading_pairs(basis @ image.T, min(count, len(basis)))[1] @ basis for basis, image in pairs]
    return np.vstack([start[:0], *found]).astype(start.dtype)


def _shared_squares(slopes: Slopes, vectors: Floats, outputs: Floats) -> Network:
    """Candidate squares for a network with several outputs, where output k has its own matrix Mₖ.

    Each starting vector is iterated towards the leading eigenvector of Σ aₖ Mₖ, for its own random row a of
    `outputs`. Most would converge to the same few units, so each is then made orthogonal to those with larger
    eigenvalues. That is done in batches of at most half the number of features.
    """
    count, width = vectors.shape
    values, vectors = lanczos_each(lambda v: slopes.contract(v[None], outputs), vectors, plan.KRYLOV_DEPTH)
    vectors, size = vectors[np.argsort(-np.abs(values), kind="stable")], max(width // 2, 1)
    vectors = np.vstack([np.linalg.qr(vectors[i : i + size].T)[0].T for i in range(0, count, size)])
    return Network.of_units(vectors[None], outputs)
