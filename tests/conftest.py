import gc
import os

import dask
import pytest
from browser import chromium, page  # noqa: F401
from distributed import Client, LocalCluster
from hypothesis import Phase, settings
from processes import Processes
from storage import disk, faults, ftp, moto, moto_server, quick_s3  # noqa: F401

# Many examples fit a model, so shrinking one that fails would take minutes.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("seeded")

# dask's own monitoring of idle clusters would take a large part of two cores. Child processes inherit this.
os.environ |= {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__GIL__ENABLED": "False",
}
# The tests' traffic stays on this machine.
os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}
dask.config.refresh()
# The tests start many processes, which would otherwise each compile every library that they import.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_collection_finish():
    """The libraries' objects live to the end, so the garbage collector need not visit them again and again."""
    gc.freeze()


@pytest.fixture(scope="session")
def shared_cluster():
    """Two worker processes, for tests that leave them as they were."""
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    ) as cluster:
        yield cluster


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as processes:
        yield processes


@pytest.fixture
def no_driver_copy(monkeypatch):
    """Small data stays on the workers, so that every pass is a round, as on large data."""
    monkeypatch.setattr("dpoly.geco.planner._Planner.driver_share", lambda self: 0.0)


@pytest.fixture
def client(shared_cluster):
    with Client(shared_cluster) as client:
        yield client


@pytest.fixture(autouse=True)
def _few_automatic_layers(request, monkeypatch):
    """Layers would double the time of every default fit, so small tables get them only in tests that ask."""
    if "automatic_layers" not in request.fixturenames:
        monkeypatch.setattr("dpoly.layers.plan.FEWEST_ROWS", 10**9)


@pytest.fixture
def automatic_layers():
    """A fit with the default settings tries product layers, as it does for users."""
