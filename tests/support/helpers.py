"""Synthetic data with a known solution, and functions that run dpoly's commands and read their output."""

import json
import time
from contextlib import contextmanager

import numpy as np
import pandas as pd
import zarr
from click.testing import CliRunner

from dpoly.cli import main
from dpoly.engine.local import LocalBackend
from dpoly.estimators.arrays import as_array
from dpoly.geco.moments import fit_whitening, summarize
from dpoly.geco.problem import Problem
from dpoly.geco.settings import Settings
from dpoly.jobs.load import Loading
from dpoly.jobs.log import Log
from dpoly.jobs.prepare import prepare
from dpoly.models.encoding import Encoding
from dpoly.models.network import Network
from dpoly.models.schema import Schema
from dpoly.sources.rows import fetch
from dpoly.sources.source import Source
from dpoly.store.drafts import create_store
from dpoly.store.opening import open_store


def quadratic(rows=600, width=6, noise=0.1, seed=0):
    """Returns Gaussian features X and the target (u·x)² − (v·x)² + w·x plus noise, for orthonormal u, v and w.

    The three directions depend only on `width`, so another `seed` gives new rows of the same function.
    """
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, width))
    u, v, w = np.linalg.qr(np.random.default_rng(width).standard_normal((width, 3)))[0].T
    return X, (X @ u) ** 2 - (X @ v) ** 2 + X @ w + noise * rng.standard_normal(rows)


def two_classes(rows=600, width=6, seed=0, noise=0.2):
    """Returns the features of `quadratic`, and labels that are 1 where its target is positive and otherwise 0."""
    X, y = quadratic(rows, width, noise, seed)
    return X, (y > 0).astype(int)


def random_network(rng, outputs, width, squares, cubes):
    """A `Network` on `width` features with Gaussian weights, and the given numbers of square and cubic units."""
    layer = rng.standard_normal((outputs + squares + 3 * cubes, width)) / np.sqrt(width)
    return Network(
        rng.standard_normal(outputs), layer, rng.standard_normal((squares + cubes, outputs)), squares
    )


def source_of(X, y=None, weight=None, group=None):
    """Wraps arrays in a `Source`, the form in which jobs take their data."""
    return Source(Schema(X.shape[1]), *(None if a is None else as_array(a) for a in (X, y, weight, group)))


@contextmanager
def problem_of(X, y, weight=None, group=None, backend=None, **options):
    """Yields the `Problem` that the solver would get for these arrays: the loaded rows, their whitening and the loss.

    `options` are fields of `Settings`. Curves are off unless `options` turn them on.
    """
    backend = backend or LocalBackend()
    prepared = prepare(backend, source_of(X, y, weight, group), Settings(**{"curves": False, **options}))
    with backend.hold(prepared.loaders) as engine:
        summary = summarize(engine)
        whitening, _ = fit_whitening(engine, summary, prepared.settings.whiten, 0)
        yield Problem(engine, summary, whitening, prepared.loss)


@contextmanager
def loaded(X, y, **options):
    """Loads the arrays in this process exactly as a fit does, and yields the loaded data with its `Problem`."""
    backend = LocalBackend()
    with Loading(Log([]), np.inf) as loading:
        yield loading.load(prepare(backend, source_of(X, y), Settings(**{"curves": False, **options})), False)


def whitened(problem, X):
    """The rows of X in the solver's whitened coordinates z, computed with dense matrices as a reference."""
    return (X - problem.whitening.mean) @ problem.whitening.weights_on_x(np.eye(X.shape[1])).T


def plain_store(path, X, y=None, chunks=None, zarr_format=3, **more):
    """Writes a zarr group as a user would, without dpoly's attributes. `more` gives further arrays by name."""
    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    group.create_array("X", data=X, chunks=chunks or X.shape)
    for name, values in {"y": y, **more}.items():
        if values is not None:
            values = np.asarray(values)
            group.create_array(
                name, shape=values.shape, dtype=str if values.dtype.kind == "U" else values.dtype
            )[:] = values
    return path


def own_store(location, X, y, overwrite=False, chunk_rows=100):
    """Writes a store with dpoly's own writer, so that it has dpoly's attributes."""
    with create_store(location, overwrite) as draft:
        draft.schema = Schema(X.shape[1])
        draft.array("X", X.shape, X.dtype, chunk_rows)[...] = X
        draft.write("y", y)
    return location


def stored_features(location):
    """The features of a store as a dense matrix, with no rare categories pooled and no missing values filled in."""
    source = open_store(location).source(need_y=False)
    X = Encoding(source.schema)(fetch(source.X.handles(LocalBackend())(0, source.rows)))
    return X.toarray() if hasattr(X, "indptr") else X


def stored(location):
    """The contents of a store as a frame: its features by name, then any of the arrays y, weight, group and id.

    The one-hot features of each column are sorted by name, so that the order of its categories does not
    matter.
    """
    store = open_store(location)
    schema, labels = store.source(need_y=False).schema, []
    frame = pd.DataFrame(stored_features(location), columns=schema.labels())
    for column in schema.all_columns:
        labels += sorted(column.labels(), key=str.casefold) if column.is_coded else column.labels()
    return frame[labels].assign(
        **{n: store.group[n][...].tolist() for n in ("y", "weight", "group", "id") if n in store.group}
    )


def imported(folder, *arguments):
    """Runs `dpoly import` into `folder`, and returns the new store's contents as a frame.

    `arguments` are the files to import, followed by any options.
    """
    first_option = next((i for i, each in enumerate(arguments) if str(each).startswith("--")), len(arguments))
    dpoly("import", *arguments[:first_option], folder / "out.zarr", *arguments[first_option:], "--overwrite")
    return stored(folder / "out.zarr")


def invoke(*args):
    """Runs a command in this process, and returns click's result. It starts no cluster unless `args` ask for one."""
    args = [str(arg) for arg in args]
    computes = args[0] in ("train", "predict", "explain", "evaluate", "pedestrians", "vca", "detect")
    if computes and not {"--workers", "--scheduler", "--scheduler-file"} & set(args):
        args += ["--workers", "0"]
    return CliRunner().invoke(main, args, catch_exceptions=False)


def dpoly(*args):
    """Runs a command that must succeed, as `invoke` does, and returns the JSON that the command prints."""
    result = invoke(*args, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def refused(*args):
    """Runs a command that must fail without a traceback, and returns what the command wrote to stderr."""
    result = invoke(*args)
    assert result.exit_code != 0, result.output
    assert "Traceback" not in result.output
    return result.stderr


def blocks_held(client, workers=None):
    """A dict from each worker's address to the number of row blocks that it has in memory, whole or in part."""

    def count(dask_worker):
        from dpoly.engine.tasks import _shelves

        own = (shelf for (address, _), (_, shelf) in list(_shelves.items()) if address == dask_worker.address)
        return sum(block is not None for shelf in own for block in shelf.blocks())

    return client.run(count, workers=workers, on_error="ignore")


def until(condition, seconds=60):
    """Polls `condition` until it gives a true value, and returns that value. It fails the test after `seconds`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def raw_table(rows=1500, seed=0, gaps=True):
    """Returns a frame of numbers, categories, booleans and dates, and a target that depends on every column.

    The target has steps, a sine wave and an interaction of two columns. With `gaps`, 4% of the values in four
    of the columns are missing.
    """
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "load": rng.lognormal(size=rows),
            "level": rng.integers(0, 8, rows),
            "site": rng.choice(["north", "south", "east"], rows),
            "grade": pd.Categorical(rng.choice([10, 2, 30], rows)),
            "new": rng.random(rows) < 0.3,
            "when": pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 700 * 24, rows), "h"),
        }
    )
    y = (
        2 * (table["load"] > 1) * (1 + (table["site"] == "north"))
        + np.sin(table["level"])
        + (table["grade"] == 2)
    )
    y += table["new"] + 1.5 * (table["when"].dt.day_of_week >= 5) + 0.1 * rng.standard_normal(rows)
    for name in ("load", "site", "grade", "when") if gaps else ():
        absent = rng.random(rows) < 0.04
        table[name] = table[name].mask(absent)
        y = y.mask(absent, 9 + table["new"]) if name == "load" else y
    return table, y.rename("amount")
