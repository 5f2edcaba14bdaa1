"""dpoly demo."""

import tempfile
import warnings
from contextlib import nullcontext
from typing import Any

import click

from dpoly.cli.common import computing, on_cluster, overwrite, reports


@click.command()
@click.option("--keep", metavar="DIR", help="Leave the stores and the model in this folder.")
@overwrite
@on_cluster
@reports
def demo(keep: str | None, overwrite: bool, where: Any, progress: Any) -> dict[str, Any]:
    """Train on handwritten digits, through zarr and a local cluster, beside a linear model."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    from dpoly.data.store import create_store, open_store
    from dpoly.files import check_target
    from dpoly.geco.settings import Settings
    from dpoly.jobs.apply import evaluate
    from dpoly.jobs.fit import fit
    from dpoly.models.model import load_model
    from dpoly.models.schema import Schema

    X, y = load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.3, stratify=y, random_state=0)
    progress.say(
        f"Handwritten digits (Alpaydin and Kaynak, UCI): {len(y_train)} to train on, {len(y_test)} to test."
    )
    with nullcontext(keep) if keep else tempfile.TemporaryDirectory(prefix="dpoly-demo-") as folder:
        check_target(path := f"{folder}/digits.dpoly", overwrite)
        for name, features, labels in (("train", X_train, y_train), ("test", X_test, y_test)):
            with create_store(f"{folder}/{name}.zarr", overwrite) as draft:
                draft.schema = Schema(X.shape[1])
                draft.write("X", features)
                draft.write("y", labels)
        train, test = (open_store(f"{folder}/{name}.zarr").source() for name in ("train", "test"))
        with computing(where, progress, "dpoly") as backend:
            progress.status("fitting a network, and a linear model to compare")
            result = fit(backend, train, Settings(), name="digits")
            result.model.save(path)
            linear = fit(backend, train, Settings(n_neurons=0), name="digits, linear").model
            with warnings.catch_warnings():
                # One test digit has ink where the training digits have nearly none, which does no harm.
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
