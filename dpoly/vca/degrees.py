"""The VCA algorithm, which takes one pass over the data for each degree.

For each degree it forms the candidate polynomials, projects out the non-vanishing polynomials of lower
degree, and splits the remainder by SVD into those that vanish (the generators) and those that do not.

As Kera and Hasegawa propose (arXiv 1911.04174), polynomials are normalised by their gradients on the data. A
polynomial's value then approximates the distance from its zero set, whatever the number of rows. A
combination of candidates that is identically zero has no gradient, which is how it is recognised and dropped.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag, solve_triangular

from dpoly.blocks.block import Rows
from dpoly.engine.protocol import Engine
from dpoly.linalg.krylov import Floats
from dpoly.models.vanishing import Basis, Degree, Vanishing
from dpoly.vca import kernels
from dpoly.vca.settings import Settings

# A combination of candidates is dropped as rounding error if its gradient is below this fraction of the
# gradients of its terms.
FLAT = 1e-7
# A polynomial vanishes at any tolerance if its value is below this fraction of the size of its terms.
ROUNDING = 100 * np.finfo(float).eps
# A generator counts as vanishing exactly if its distance from the data is below this.
EXACT = 1e-9


def fit_frame(engine: Engine, settings: Settings) -> Vanishing:
    """Find the centre and the projection that give the rows mean 0 and mean squared length 1, in one pass.

    The projection includes any standardisation and principal components. The result has no polynomials yet.
    """
    factor = _square(engine.reduce(kernels.affine_factor, combine=kernels.merge))
    center, spread = factor[0, 1:] / factor[0, 0], factor[1:, 1:] / abs(factor[0, 0])
    deviation = np.linalg.norm(spread, axis=0)
    varies = deviation > 1e-13 * np.abs(center)
    projection = np.diag(
        1 / np.where(varies, deviation, np.abs(center) + 1) if settings.standardize else np.ones(len(center))
    )
    if settings.n_components is not None and settings.n_components < len(center):
        projection = np.linalg.svd(spread @ projection)[2][: settings.n_components] @ projection
    return Vanishing(center, projection / (np.linalg.norm((spread * varies) @ projection.T) or 1.0))


def fit_bases(
    engine: Engine, frame: Vanishing, n_sets: int, settings: Settings, tol: float, rows: Rows
) -> Vanishing:
    """Find the polynomials of each of the `n_sets` classes, or of all rows if `n_sets` is 1, degree by degree."""
    bases = [Basis()] * n_sets
    growing = dict(enumerate(bases))
    while growing:
        factors = engine.reduce(kernels.degree_factors, frame, growing, rows=rows, combine=kernels.merge)
        for (k, basis), (values, gradients) in zip(growing.items(), factors, strict=True):
            # A rare class may have no rows in this selection.
            if len(values):
                degree = _split(
                    _square(values), gradients if basis.degrees else None, 1 + sum(basis.counts), tol
                )
                bases[k] = _settle(Basis((*basis.degrees, degree)), len(frame.projection))
        growing = {k: bases[k] for k in growing if bases[k].degrees and bases[k].counts[-1]}
        if growing and not settings.goes_on(list(growing.values())):
            break
    return replace(frame, bases=tuple(bases))


def _split(values: Floats, gradients: Floats | None, lower: int, tol: float) -> Degree:
    """Split one degree's candidates into non-vanishing polynomials and generators.

    `values` and `gradients` are the triangular QR factors of the terms' values and gradients on the data. The
    first `lower` terms are the non-vanishing polynomials of lower degree, and the rest are the candidates. At
    degree 1 `gradients` is None, because the candidates are the coordinates, whose gradients are unit
    vectors.
    """
    total, values = abs(values[0, 0]), values / abs(values[0, 0])
    gradients = np.eye(len(values))[1:] if gradients is None else gradients / total
    projection = solve_triangular(values[:lower, :lower], values[:lower, lower:])
    residuals = np.vstack([-projection, np.eye(len(values) - lower)])

    scale = np.linalg.norm(gradients, axis=0) @ np.abs(residuals) + 1e-300
    _, steepness, axes = np.linalg.svd(gradients @ residuals / scale, full_matrices=False)
    unit_gradient = (axes[steepness > FLAT] / scale).T / steepness[steepness > FLAT]
    _, distances, mixing = np.linalg.svd(values[lower:, lower:] @ unit_gradient, full_matrices=False)
    polynomials = mixing @ (residuals @ unit_gradient).T

    vanishes = distances <= np.maximum(tol, ROUNDING * np.abs(polynomials) @ np.linalg.norm(values, axis=0))
    return Degree(
        polynomials[~vanishes] / distances[~vanishes, None],
        polynomials[vanishes][::-1],
        distances[vanishes][::-1],
    )


def _settle(basis: Basis, width: int) -> Basis:
    """Make the last degree's generators reproducible, by using their values at fixed random points.

    Rounding errors would otherwise decide their signs, and the rotation among those that vanish exactly.
    Exactly vanishing combinations that only repeat generators of lower degree are dropped.
    """
    last = basis.degrees[-1]
    if not len(last.generators):
        return basis
    probes = np.random.default_rng(0).standard_normal((basis.n_generators + 8, width)).T / np.sqrt(width)
    *earlier, values = basis.generators(np.ones(probes.shape[1]), probes)
    span, exact = np.linalg.qr(np.vstack([values[:0], *earlier]).T)[0], int(np.sum(last.distances < EXACT))
    axes, sizes, _ = np.linalg.svd(values[:exact] - values[:exact] @ span @ span.T, full_matrices=False)
    turn = block_diag(axes.T[sizes > EXACT * np.linalg.norm(values[:exact])], np.eye(len(values) - exact))
    turn *= np.where(turn @ values.sum(axis=1) < 0, -1, 1)[:, None]
    last = Degree(last.nonvanishing, turn @ last.generators, np.sqrt(turn**2 @ last.distances**2))
    return Basis((*basis.degrees[:-1], last))


def _square(factor: Floats) -> Floats:
    """Pad a triangular factor with rows of zeros to make it square. It is short if the data had few rows."""
    return np.pad(factor, ((0, factor.shape[1] - len(factor)), (0, 0)))
