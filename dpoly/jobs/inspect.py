"""The descriptions of a data store and of a model that `dpoly inspect` prints."""

from functools import reduce
from typing import Any

import numpy as np

from dpoly.engine.protocol import Backend
from dpoly.engine.share import one_blas_thread
from dpoly.errors import DpolyError
from dpoly.linalg.krylov import Floats
from dpoly.models import explain
from dpoly.models.deep_effects import DeepDecomposition
from dpoly.models.effects import USUAL_PAIRS
from dpoly.models.model import Model
from dpoly.models.readable import readable
from dpoly.models.schema import Schema
from dpoly.models.vanishing import Basis
from dpoly.prepass.survey import survey
from dpoly.prepass.task import guessed_task
from dpoly.sources.rows import fetch, numeric
from dpoly.store.chunks import chunk_shape
from dpoly.store.opening import Store
from dpoly.store.zarr_arrays import InZarr

# A store's column statistics are computed from about this many feature values, unless it is being verified.
SAMPLE_CELLS = 2**25


def describe_store(backend: Backend, store: Store, verify: bool, top: int) -> dict[str, Any]:
    """Return a store's arrays, a summary of its targets, and statistics of its first `top` numeric features.

    The statistics come from evenly spaced blocks of rows. With `verify`, every chunk of the store is read.
    """
    source = store.source(need_y=False)
    arrays = {name: node for name, node in store.members().items() if hasattr(node, "shape")}
    result: dict[str, Any] = {
        "kind": "store",
        "format": store.format,
        "rows": source.rows,
        "features": source.schema.n_features,
        "kinds": {column.name: str(column) for column in (source.schema.columns or ())[:top]} or None,
        "arrays": [
            {
                "name": name,
                "shape": a.shape,
                "dtype": str(a.dtype),
                "chunks": chunk_shape(a),
                "bytes": a.nbytes_stored() if a.store.supports_listing else None,
            }
            for name, a in arrays.items()
        ],
    }
    pieces = source.pieces(backend)
    if source.y is not None:
        found = survey(backend, pieces)
        result["task"] = guessed_task(found, source.schema)
        if result["task"] == "classify" and found.labels is not None:
            amount = "rows" if source.weight is None else "weight"
            counts = {
                label: round(w) if source.weight is None else w for label, w in sorted(found.labels.items())
            }
            result["classes"] = [{"label": label, amount: count} for label, count in counts.items()]
        elif found.mean is not None:
            mean, deviation = found.moments()
            result["target"] = {"mean": mean.tolist(), "deviation": deviation.tolist()}

    stride = 1 if verify else max(round(source.rows * source.X.cells / SAMPLE_CELLS), 1)
    read, outline = pieces[::stride], source.schema.outline()
    count, mean, scatter, low, high = reduce(
        _merge, backend.map(column_statistics, ((outline, p.X, top) for p in read))
    )
    rows = sum(piece.rows for piece in read)
    figures = np.column_stack([low, mean, high, np.sqrt(scatter / np.maximum(count, 1))])
    names = (name for column in source.schema.all_columns if not column.is_coded for name in column.labels())
    result["statistics_rows"] = rows
    result["columns"] = [
        {
            "name": name,
            **{
                key: float(v) if n else None
                for key, v in zip(("min", "mean", "max", "deviation"), row, strict=True)
            },
            "not_finite": int(rows - n),
        }
        for name, row, n in zip(names, figures, count, strict=False)
    ]
    if verify:
        for name in (name for name in arrays if name.partition("/")[0] != "X" and arrays[name].ndim):
            array = InZarr(arrays[name], store.url, complete=store.format is not None)
            sum(backend.map(count_rows, ((handle,) for handle in array.cut(16 * array.chunk_rows, backend))))
        result["verified_chunks"] = sum(array.nchunks for array in arrays.values())
    source.verify()
    return result


def count_rows(handle: Any) -> int:
    return len(fetch(handle))


def column_statistics(schema: Schema, handle: Any, top: int) -> tuple[Floats, ...]:
    """Return statistics of the finite values in each of a piece's first `top` numeric features.

    They are the count, the mean, the sum of squared deviations from the mean, the minimum and the maximum.
    """
    X = schema.separated(numeric(fetch(handle)))[0][:, :top]
    X = np.asarray(X.toarray() if hasattr(X, "toarray") else X, np.float64)
    finite = np.isfinite(X)
    count = finite.sum(axis=0)
    mean = X.sum(axis=0, where=finite) / np.maximum(count, 1)
    low, high = X.min(axis=0, where=finite, initial=np.inf), X.max(axis=0, where=finite, initial=-np.inf)
    return count, mean, ((X - mean) ** 2).sum(axis=0, where=finite), low, high


def _merge(a: tuple[Floats, ...], b: tuple[Floats, ...]) -> tuple[Floats, ...]:
    """Combine the results of `column_statistics` for two disjoint sets of rows."""
    step, share = b[1] - a[1], b[0] / np.maximum(a[0] + b[0], 1)
    scatter = a[2] + b[2] + step**2 * a[0] * share
    return a[0] + b[0], a[1] + step * share, scatter, np.minimum(a[3], b[3]), np.maximum(a[4], b[4])


@one_blas_thread()
def describe_model(model: Model, top: int) -> dict[str, Any]:
    """Return a model's task and training result, with its `top` features and interactions or its VCA polynomials."""
    result = {
        "kind": "model",
        "format": model.format,
        "task": model.task,
        "loss": model.loss,
        "features": model.schema.n_features,
        "classes": None if model.classes is None else model.classes.tolist(),
        **model.result,
    }
    if model.kind != "vanishing":
        function, shares = model.function, model.importances()
        names = model.explanation_names
        result |= {
            "curves": model.curves is not None,
            "layers": function.n_layers,
            "depth": 3 if model.parameters["depth"] == 3 else 2,
            "solver": model.parameters["solver"].replace("auto", "refined"),
            "weights": function.size,
            "importances": [
                {"feature": names[i], "share": shares[i]} for i in np.argsort(-shares, kind="stable")[:top]
            ],
            "interactions": interactions(model, top),
            "left_out": model.left_out(model.decomposition.strongest_pairs(USUAL_PAIRS))
            if _is_sampled(model)
            else None,
        }
    else:
        labels = [None] if model.classes is None else model.classes.tolist()
        sets = [_describe_basis(model, basis, top) for basis in model.function.bases]
        result |= (
            sets[0] if model.classes is None else {"by_class": dict(zip(map(str, labels), sets, strict=True))}
        )
    return result


def _describe_basis(model: Model, basis: Basis, top: int) -> dict[str, Any]:
    try:
        texts = readable(model.function, basis, model.schema.labels(), minimal=True, digits=6)[:top]
    # The polynomials have too many terms to be written out as text, so none are listed.
    except DpolyError:
        texts = []
    return {
        "n_nonvanishing": basis.counts,
        "n_generators": [len(degree.generators) for degree in basis.degrees],
        "polynomials": [{"vanishes": text} for text in texts] or None,
    }


def _is_sampled(model: Model) -> bool:
    """Return whether the model's interactions are estimated by sampling.

    That is so for a model with product layers whose inputs are few enough to examine one at a time.
    """
    return isinstance(parts := model.decomposition, DeepDecomposition) and not parts.has_many_numbers


def interactions(model: Model, count: int) -> list[dict[str, Any]]:
    """Return the `count` pairs of inputs that interact most strongly, with their names and strengths.

    For a plain polynomial each pair also has the coefficient of its product. With several outputs, that is
    the coefficient of greatest magnitude.
    """
    if model.curves is not None or model.schema.many_values or _is_sampled(model):
        axes, pairs = model.decomposition.axes, model.decomposition.strongest_pairs(count)
        return [{"first": axes[i].name, "second": axes[j].name, "strength": size} for i, j, size in pairs]
    names, outputs = (
        model.schema.labels(),
        model.schema.targets if model.classes is None else model.classes.tolist(),
    )
    found = []
    for i, j, coefficients in explain.interactions(model.function.shallow, count):
        k = int(np.abs(coefficients).argmax())
        pair = {
            "first": names[i],
            "second": names[j],
            "strength": float(np.linalg.norm(coefficients)),
            "coefficient": float(coefficients[k]),
        }
        found.append(pair if len(coefficients) == 1 else {**pair, "output": outputs[k] if outputs else k})
    return found
