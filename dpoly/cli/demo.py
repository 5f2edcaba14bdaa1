"""The command `dpoly demo`, which trains on scikit-learn's handwritten digits to show that an installation works."""

import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

from dpoly.cli.common import computing, new_run, on_cluster, overwrite, reports
from dpoly.cli.declare import FOLDER, Topic, option, subcommand
from dpoly.options import Section


@subcommand(Topic.MAIN, "dpoly demo", "dpoly demo --keep digits --workers 0")
@option(
    "--keep",
    section=Section.COMMON,
    type=FOLDER,
    metavar="DIR",
    help="Keep the two stores and the model in this folder. Otherwise they are deleted at the end.",
)
@overwrite
@on_cluster
@reports
def demo(keep: str | None, overwrite: bool, where: Any, progress: Any) -> dict[str, Any]:
    """Train on handwritten digits, to see that dpoly works.

    The demo writes the digits to zarr stores, trains a polynomial network and a linear model on a local cluster, and
    prints the test accuracy of both. It needs no files and downloads nothing.
    """
    from dpoly.files import check_target
    from dpoly.geco.settings import Settings
    from dpoly.jobs.apply import evaluate
    from dpoly.jobs.fit import fit
    from dpoly.models.model import load_model
    from dpoly.store.opening import open_store

    with (
        nullcontext(keep) if keep else tempfile.TemporaryDirectory(prefix="dpoly-demo-") as folder,
        ThreadPoolExecutor(1) as pool,
    ):
        check_target(path := f"{folder}/digits.dpoly", overwrite)
        # The stores are written on another thread while the cluster starts.
        stores = pool.submit(_write_digits, str(folder), overwrite)
        with (
            computing(where, progress, run := new_run("handwritten digits", None, "digits")) as backend,
            warnings.catch_warnings(),
        ):
            train, test = (open_store(store).source() for store in stores.result())
            progress.say(
                f"Handwritten digits (Alpaydin and Kaynak, UCI): {train.rows} to train on, {test.rows} to test."
            )
            progress.status("fitting a network, and a linear model to compare")
            result = fit(backend, train, Settings(), run=run)
            result.model.save(path, overwrite)
            linear = fit(backend, train, Settings(n_neurons=0), name="digits, linear").model
            # One test digit has ink where the training digits have nearly none, which sets off a harmless warning.
            warnings.filterwarnings("ignore", ".*far outside the training range")
            scores, linear_scores = (
                evaluate(backend, model, test).summary() for model in (load_model(path), linear)
            )
    figures = {key: result.summary()[key] for key in ("neurons", "alpha", "rounds", "fit_seconds")}
    return {
        **figures,
        "accuracy": scores["accuracy"],
        "linear_accuracy": linear_scores["accuracy"],
        "model": keep and path,
    }


def _write_digits(folder: str, overwrite: bool) -> list[str]:
    """Writes 70% of the digits to a training store and 30% to a test store, and returns the two locations."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    from dpoly.models.schema import Schema
    from dpoly.store.drafts import create_store

    X, y = load_digits(return_X_y=True)
    parts = train_test_split(X, y, test_size=0.3, stratify=y, random_state=0)
    stores = [f"{folder}/{name}.zarr" for name in ("train", "test")]
    for store, features, labels in zip(stores, parts[:2], parts[2:], strict=True):
        with create_store(store, overwrite) as draft:
            draft.schema = Schema(X.shape[1])
            draft.write("X", features)
            draft.write("y", labels)
    return stores
