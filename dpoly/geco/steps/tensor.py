"""The greedy step for cubes: maximise mean (a·g)(w·z)(u·z)(v·z) over unit vectors.

The tensor is never formed. Both methods run all their starts in the same rounds, and return the
factors (3, starts, d) and output directions (starts, K) that they reach.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from dpoly.geco import plan
from dpoly.linalg.krylov import Floats, lanczos_each, unit_rows

Contract = Callable[[Floats, Floats], Floats]  # factors (p, m, d), outputs (m, K) -> (m, d)
Aim = Callable[[Floats], Floats]  # factors -> the best output directions for them


def alternating(contract: Contract, aim: Aim, factors: Floats, sweeps: int) -> tuple[Floats, Floats]:
    """Replace each factor in turn by the best one for the other two. No sweep lowers a value."""
    factors = unit_rows(factors)
    for _ in range(sweeps):
        outputs = aim(factors)
        for i in range(3):
            factors[i] = unit_rows(contract(factors[[i - 1, i - 2]], outputs))
    return factors, outputs


def figure_1(
    contract: Contract,
    draw: Callable[[int], tuple[Floats, Floats]],
    width: int,
    tau: float,
    delta: float,
    keep: int,
) -> tuple[Floats, Floats]:
    """The paper's method: for each of many random w, the leading eigenvector of mean g (w·z) z zᵀ.

    That matrix is symmetric, so its best u and v are one eigenvector, up to sign. With one output,
    the best start is within (1 - tau) / sqrt(2 width) of the maximum with probability 1 - delta
    (Lemma 3). `draw(m)` gives m random vectors and m output directions. The best `keep` return.
    """
    # Half of delta is for no w being near the best one, and half for Lanczos falling short of
    # 1 - tau. Its depth is Kuczyński and Woźniakowski's bound, applied to the matrix's square.
    starts = math.ceil(2 * width * math.log(2 / delta))
    depth = math.ceil(math.log(3.3 * math.sqrt(width) / delta) / math.sqrt(1 - (1 - tau) ** 2)) + 1
    batch = max(int(plan.DRIVER_BYTES) // (8 * depth * width), 1)  # The Lanczos bases are held on the driver.
    best: list[tuple[float, Floats, Floats]] = []
    for done in range(0, starts, batch):
        w, outputs = draw(min(batch, starts - done))
        w = unit_rows(w)
        values, u = lanczos_each(partial(_along, contract, w, outputs), draw(len(w))[0], depth)
        best += zip(np.abs(values), np.stack([w, u, u], axis=1), outputs, strict=True)
        best = sorted(best, key=lambda found: -found[0])[:keep]
    return np.stack([found[1] for found in best], axis=1), np.stack([found[2] for found in best])


def _along(contract: Contract, w: Floats, outputs: Floats, vectors: Floats) -> Floats:
    return contract(np.stack([w, vectors]), outputs)
