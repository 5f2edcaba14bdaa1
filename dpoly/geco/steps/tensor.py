"""The greedy step for cubes: maximises mean (a·g)(w·z)(u·z)(v·z) over vectors a, w, u and v of length 1.

g is the loss's derivative at a row, and a holds the cube's output weights. The tensor is never formed. Both
methods advance many random starts in the same passes over the data, and return the factors (3, starts, d) and
the output directions (starts, K) that they reach.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from dpoly.geco import plan
from dpoly.linalg.krylov import Floats, lanczos_each, unit_rows

# The type of `Slopes.contract`, which maps factors (p, m, d) and output directions (m, K) to vectors (m, d).
Contract = Callable[[Floats, Floats], Floats]
# A function that returns the best output directions (m, K) for cubes with the given factors (3, m, d).
Aim = Callable[[Floats], Floats]


def alternating(contract: Contract, aim: Aim, factors: Floats, sweeps: int) -> tuple[Floats, Floats]:
    """Alternating power iteration: replaces each of the three factors in turn by the best one given the other two.

    That is repeated `sweeps` times, and no repetition lowers the maximised value.
    """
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
    """The method of the paper's Figure 1: for each of many random w, the leading eigenvector of mean g (w·z) z zᵀ.

    That matrix is symmetric, so the best u and v are the same eigenvector, up to sign. With one output, the
    best start reaches at least (1 - tau) / √(2 width) times the maximum, with probability 1 - delta (Lemma
    3). `draw(m)` gives m random vectors and m output directions. The best `keep` cubes are returned.
    """
    # The failure probability delta is split in two: half for no random w being near the best one, and half
    # for Lanczos iteration missing the eigenvalue by more than the fraction tau. The number of Lanczos steps
    # is Kuczyński and Woźniakowski's bound, applied to the square of the matrix.
    starts = math.ceil(2 * width * math.log(2 / delta))
    depth = math.ceil(math.log(3.3 * math.sqrt(width) / delta) / math.sqrt(1 - (1 - tau) ** 2)) + 1
    # The starts run in batches whose Lanczos bases fit in the memory allowed on the driver.
    batch = max(int(plan.DRIVER_BYTES) // (8 * depth * width), 1)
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
