"""Generated zarr stores."""

import numpy as np

from dpoly.models.schema import Schema
from dpoly.store.drafts import Appender, create_store
from dpoly.store.rounded import round_features


def write(path, width, parts, rounded=False):
    """Write a store from parts. Each part maps the names of the store's arrays to their next rows."""
    with create_store(path) as draft:
        draft.schema, arrays = Schema(width), {}
        for part in parts:
            for name, values in part.items():
                arrays.setdefault(name, Appender(draft, name)).append(values)
        for array in arrays.values():
            array.close()
        if rounded:
            round_features(draft)
    return path


def planted(rows, width, seed=0):
    """Parts for `write`, whose class depends on two squares and a linear term of the features, with noise."""
    rng, step = np.random.default_rng(seed), 2**22 // width
    for start in range(0, rows, step):
        X = rng.standard_normal((min(step, rows - start), width), np.float32)
        yield {
            "X": X,
            "y": (X[:, 0] + X[:, 1]) ** 2 / 2 - X[:, 2] ** 2 + X[:, 3] + rng.logistic(size=len(X)) > 0,
        }


def sparse_store(path, rows, width=100_000, fields=30):
    """Write a store of one-hot fields, whose class depends on the product of two fields' effects."""
    rng = np.random.default_rng(0)
    values = (width // fields * rng.random((rows, fields)) ** 4).astype(np.int32)
    indices = values + width // fields * np.arange(fields, dtype=np.int32)
    effects = rng.standard_normal(width)[indices[:, :3]]
    with create_store(path) as draft:
        draft.schema = Schema(width)
        draft.group.create_group("X", attributes={"encoding": "csr", "shape": [rows, width]})
        arrays = {
            "data": np.ones(indices.size, "f4"),
            "indices": indices.ravel(),
            "indptr": fields * np.arange(rows + 1),
        }
        for name, array in arrays.items():
            draft.array(f"X/{name}", array.shape, array.dtype, 2**18)[...] = array
        draft.write("y", effects[:, 0] * effects[:, 1] + effects[:, 2] + rng.logistic(size=rows) > 0)
    return path
