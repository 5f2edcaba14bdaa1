"""An import on a cluster writes the same store as an import in one process."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import dpoly, raw_table, refused, stored
from sklearn.datasets import dump_svmlight_file


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    """Lowers the size thresholds, so that tiny files are split over several tasks and several chunks."""
    monkeypatch.setattr("dpoly.ingest.segments.SMALLEST_BYTES", 100)
    monkeypatch.setattr("dpoly.jobs.reader.SMALLEST_BYTES", 100)
    monkeypatch.setattr("dpoly.store.drafts.CHUNK_CELLS", 2000)
    monkeypatch.setattr("dpoly.store.drafts.SPARSE_CHUNK", 256)


def write_parts(folder, suffix):
    folder.mkdir()
    table, y = raw_table(900)
    table = table.assign(y=y, key=[f"k{i}" for i in range(900)], user=[f"u{i % 150}" for i in range(900)])
    for i, rows in enumerate(np.split(np.arange(900), [1, 300, 310, 700])):
        part, path = table.iloc[rows], folder / f"{i}.{suffix}"
        if suffix == "svm":
            dump_svmlight_file(
                scipy.sparse.random_array((len(rows), 50 + i), density=0.1, rng=i).toarray(), rows, str(path)
            )
        elif suffix == "csv":
            part.to_csv(path, index=False)
        else:
            part.assign(v=list(np.outer(rows, [1, 2]))).to_parquet(path)


@pytest.mark.parametrize(
    "suffix, options",
    [
        ("parquet", ["--target", "y", "--id", "key", "--drop", "user", "--impute"]),
        ("parquet", ["--target", "y", "--id", "key", "--group", "user"]),
        ("csv", ["--target", "y", "--id", "key"]),
        ("svm", []),
    ],
)
def test_the_cluster_writes_the_same_stores(tmp_path, client, suffix, options):
    write_parts(tmp_path / "parts", suffix)
    before = client.cluster.scheduler.task_prefixes.get("dpoly-import-segment")
    before = before.state_counts["memory"] if before else 0
    summaries = [
        dpoly(
            "import",
            tmp_path / "parts",
            tmp_path / name,
            "--test",
            tmp_path / f"{name}-test",
            *options,
            *where,
        )
        for name, where in (("here", ()), ("there", ("--scheduler", client.scheduler.address)))
    ]
    assert client.cluster.scheduler.task_prefixes["dpoly-import-segment"].state_counts["memory"] > before + 1
    assert summaries[0] | {"store": 0, "test_store": 0} == summaries[1] | {"store": 0, "test_store": 0}
    for side in ("", "-test"):
        pd.testing.assert_frame_equal(stored(tmp_path / f"here{side}"), stored(tmp_path / f"there{side}"))


def test_a_bad_row_on_a_worker_is_named_and_leaves_no_store(tmp_path, client):
    for i in range(4):
        pd.DataFrame({"a": [1.0, np.inf if i == 3 else 2.0], "y": [0, 1]}).to_parquet(
            tmp_path / f"{i}.parquet"
        )
    message = refused(
        "import",
        tmp_path / "*.parquet",
        tmp_path / "s",
        "--target",
        "y",
        "--scheduler",
        client.scheduler.address,
    )
    assert "3.parquet, row 1" in message and "infinite" in message
    assert not list(tmp_path.glob("s*"))
