"""The settings of a test run, and the fixtures that many test modules use."""

import ctypes
import gc
import importlib
import os
import platform
import sys
from contextlib import suppress

import pytest
from hypothesis import Phase, settings

# The tests start many processes. Without cached byte code, each would compile every library that it imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# Child processes inherit these variables.
os.environ |= {
    # dask's own monitoring of idle clusters would take a large part of two cores.
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "500ms",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__GIL__ENABLED": "False",
    # Idle threads of OpenBLAS and OpenMP sleep at once. By default they spin, on cores that other tests need.
    "OPENBLAS_THREAD_TIMEOUT": "4",
    "OMP_WAIT_POLICY": "passive",
    # No library sends telemetry, so the tests' traffic stays on the local machine.
    "ORT_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}

# Of the libraries that test modules import, these take longest to compile.
LARGE_LIBRARIES = ["scipy.stats", "pandas", "polars", "sklearn.ensemble", "dask.dataframe", "numba"]
LARGE_LIBRARIES += ["cvxpy", "xarray", "distributed"]

# These modules of tests/support define further fixtures.
pytest_plugins = ["browser", "storage"]

# Hypothesis draws the same examples in every run. It does not shrink a failing example: many examples fit a
# model, so shrinking would take minutes.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("seeded")


def pytest_configure():
    """Makes glibc keep freed memory for reuse. Otherwise each large temporary array costs page faults."""
    if platform.libc_ver()[0] == "glibc":
        # These are M_TRIM_THRESHOLD and M_MMAP_THRESHOLD of malloc.h.
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**28)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
    if "dask" in sys.modules:  # dask reads the environment when it is imported.
        sys.modules["dask"].config.refresh()


def _import_a_share_of_the_libraries():
    """Lets each xdist worker begin with different libraries, so that each library is compiled only once.

    In a new environment, workers that import the same modules at the same moment all compile their byte code.
    """
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        number, count = int(worker.removeprefix("gw")), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        for name in LARGE_LIBRARIES[number::count]:
            with suppress(ImportError):  # The test module that needs the library reports its absence.
                importlib.import_module(name)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The objects that imports create live to the end of the run, so the garbage collector is told to skip them."""
    gc.disable()
    try:
        _import_a_share_of_the_libraries()
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(items):
    """Runs the examples of the docs first. They are the longest tests, so at the end they would leave a core idle."""
    items.sort(key=lambda item: item.path.name != "test_docs.py")


@pytest.fixture(scope="session")
def shared_cluster():
    """A cluster of two worker processes. All tests share it, so none may stop or alter its workers."""
    import dask.config
    from processes import users_cluster

    # The cluster is idle for most of the run, so its workers check their memory less often than by default.
    with dask.config.set({"distributed.worker.memory.monitor-interval": "5s"}):
        cluster = users_cluster(2)
    with cluster:
        yield cluster


@pytest.fixture
def client(shared_cluster):
    """The default dask client for the length of one test, connected to the shared cluster."""
    from distributed import Client

    with Client(shared_cluster) as client:
        yield client


@pytest.fixture
def processes(tmp_path):
    """Starts schedulers, workers and commands as real processes, and kills them after the test."""
    from processes import Processes

    with Processes(tmp_path) as processes:
        yield processes


@pytest.fixture
def no_driver_copy(monkeypatch):
    """Stops a fit from copying small data to the driver, so every pass runs on the workers, as on large data."""
    monkeypatch.setattr("dpoly.geco.planner._Planner.driver_share", lambda self: 0.0)


@pytest.fixture(autouse=True)
def _no_automatic_layers(request, monkeypatch):
    """Stops default fits from trying product layers, which would double their time.

    A test opts out by requesting the fixture `automatic_layers`.
    """
    if "automatic_layers" not in request.fixturenames:
        monkeypatch.setattr("dpoly.layers.plan.FEWEST_ROWS", 10**9)


@pytest.fixture
def automatic_layers():
    """Lets a fit with the default settings try product layers, as it does for users."""
