"""A store that dpoly wrote, and that has since lost a chunk file, is refused however it is opened."""

import shutil
import threading
import warnings
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import dask
import dask.array as da
import dask.dataframe as dd
import icechunk
import numpy as np
import pytest
import xarray as xr
import zarr
from helpers import dpoly, own_store, plain_store, quadratic, refused
from zarr.buffer import cpu
from zarr.codecs import Crc32cCodec

from dpoly import VCA, DpolyError, GECORegressor
from dpoly.engine.local import LocalBackend
from dpoly.sources.rows import fetch
from dpoly.store.opening import open_store

X, Y = quadratic(300, 3)
QUICK = ("--neurons", 0, "--alpha", 1)
later_zarr = pytest.mark.skipif(
    not hasattr(zarr.Array, "write_chunk_sizes"), reason="needs a zarr that Python 3.11 cannot install"
)


def regressor():
    return GECORegressor(0, alpha=1, curves=False)


@pytest.fixture(scope="module")
def model():
    return regressor().fit(X, Y)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """A store from which one chunk of X and the only chunk of y have been deleted."""
    store = own_store(tmp_path_factory.mktemp("lost") / "s.zarr", X, Y)
    (store / "X/c/1/0").unlink()
    (store / "y/c/0").unlink()
    return store


def in_memory(store):
    files = (path for path in store.rglob("*") if path.is_file())
    buffer = cpu.Buffer.from_bytes
    return zarr.storage.MemoryStore(
        {str(path.relative_to(store)): buffer(path.read_bytes()) for path in files}
    )


WAYS = {
    "in its group": lambda store: zarr.open_group(store)["X"],
    "on its own": lambda store: zarr.open_array(store / "X"),
    "from above": lambda store: zarr.open_array(store.parent, path="s.zarr/X"),
    "through fsspec": lambda store: zarr.open_array(f"local://{store}/X"),
    "zipped": lambda store: zarr.open_array(
        zarr.storage.ZipStore(shutil.make_archive(store.parent / "copy", "zip", store)), path="X", mode="r"
    ),
    "in memory": lambda store: zarr.open_array(in_memory(store), path="X"),
    "dask": lambda store: da.from_zarr(store / "X"),
    "dask, inline": lambda store: da.from_zarr(store, "X", inline_array=True) * 2,
    "dask, optimized": lambda store: dask.optimize(da.from_zarr(store, "X") + 1)[0],
    "dask, filtered": lambda store: (rows := da.from_zarr(store, "X"))[rows[:, 0] < 99],
    "dask frame": lambda store: dd.from_dask_array(da.from_zarr(store, "X")),
    "xarray": lambda store: xr.DataArray(da.from_zarr(store, "X")),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_estimator_refuses_the_features(store, model, way):
    rows = WAYS[way](store)
    for use in (
        partial(regressor().fit, y=Y),
        model.predict,
        partial(model.score, y=Y),
        model.explain,
        VCA().fit,
    ):
        with pytest.raises(DpolyError, match="c/1/0 .* missing"):
            use(rows)


@pytest.mark.parametrize("opened", [zarr.open_array, da.from_zarr])
def test_an_estimator_refuses_what_goes_with_the_rows(store, model, opened):
    lost = opened(store / "y")
    uses = [partial(regressor().fit, X, Y, **{name: lost}) for name in ("sample_weight", "groups", "offset")]
    for use in (*uses, partial(regressor().fit, X, lost), partial(model.score, X, lost)):
        with pytest.raises(DpolyError, match="c/0 .* missing"):
            use()


def test_a_cluster_refuses_it(store, client, tmp_path):
    with pytest.raises(DpolyError, match="c/1/0 .* missing"):
        regressor().fit(da.from_zarr(store, "X"), Y)
    assert "is missing" in refused(
        "train", store, "-o", tmp_path / "m", "--scheduler", client.scheduler.address
    )


def test_every_command_refuses_it(store, model, tmp_path):
    model.save(tmp_path / "m")
    whole = own_store(tmp_path / "whole", X, Y)
    zarr.open_group(store.parent, mode="a")
    for command in (
        ("train", whole, "--validation", store, "-o", tmp_path / "other", *QUICK),
        ("train", whole, store, "-o", tmp_path / "other", *QUICK),
        ("predict", tmp_path / "m", store, "-o", tmp_path / "p.csv"),
        ("explain", tmp_path / "m", store, "-o", tmp_path / "p.csv"),
        ("evaluate", tmp_path / "m", store),
        ("import", store.parent, tmp_path / "again", "--features", "s.zarr/X", "--target", "s.zarr/y"),
    ):
        assert "is missing" in refused(*command), command
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m", "whole"]


def test_a_web_server_is_asked_for_each_chunk(store, model):
    own_store(store.parent / "whole", X, Y)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=store.parent)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            np.testing.assert_allclose(model.predict(da.from_zarr(f"{url}/whole/X")), model.predict(X))
            with pytest.raises(DpolyError, match="c/1/0 .* missing"):
                model.predict(da.from_zarr(f"{url}/s.zarr/X"))
        finally:
            server.shutdown()


@pytest.mark.parametrize("lazy", [False, True])
def test_chunks_of_zeros_that_zarr_left_out_are_only_counted(tmp_path, model, lazy):
    rows = np.where(np.arange(300)[:, None] < 100, 0, X)
    array = zarr.open_group(tmp_path).create_array("X", data=rows, chunks=(100, 3), compressors=Crc32cCodec())
    with pytest.warns(UserWarning, match="1 of the 3 chunks"):
        np.testing.assert_allclose(model.predict(da.from_zarr(array) if lazy else array), model.predict(rows))


def test_small_arrays_in_icechunk_are_read(tmp_path, model):
    session = icechunk.Repository.create(icechunk.local_filesystem_storage(str(tmp_path))).writable_session(
        "main"
    )
    group = zarr.open_group(plain_store(session.store, X, Y, (100, 3)))
    np.testing.assert_allclose(
        regressor().fit(group["X"], group["y"]).predict(X), model.predict(X), atol=1e-6
    )


@later_zarr
def test_the_fused_pipeline_misses_no_lost_chunk(tmp_path):
    with zarr.config.set({"codec_pipeline.path": "zarr.core.codec_pipeline.FusedCodecPipeline"}):
        (piece,) = open_store(own_store(tmp_path / "s", X, Y)).source().pieces(LocalBackend())
        np.testing.assert_array_equal(fetch(piece.X), X)
        (tmp_path / "s/X/c/1/0").unlink()
        with pytest.raises(DpolyError, match="X/c/1/0 .* missing"):
            fetch(piece.X)


@later_zarr
@pytest.mark.parametrize(
    "layout", [{"chunks": [[50, 150, 100], [3]]}, {"chunks": (50, 3), "shards": [[50, 150, 100], [3]]}]
)
def test_chunks_of_unequal_sizes_are_read(tmp_path, model, layout):
    with zarr.config.set({"array.rectilinear_chunks": True}), warnings.catch_warnings():
        warnings.filterwarnings("error", ".* absent")
        group = zarr.open_group(tmp_path / "s")
        array = group.create_array("X", data=X, **layout)
        group.create_array("y", data=Y)
        np.testing.assert_allclose(model.predict(array), model.predict(X))
        assert dpoly("inspect", tmp_path / "s", "--verify")["rows"] == 300
        (tmp_path / "s/X/c/1/0").write_bytes(b"damaged")
        assert "Chunk X/c/1/0" in refused("train", tmp_path / "s", "-o", tmp_path / "m", *QUICK)
