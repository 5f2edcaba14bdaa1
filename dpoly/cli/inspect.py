"""The command `dpoly inspect`, which describes a store, a model or a checkpoint."""

from dataclasses import replace
from typing import Any

import click

from dpoly.cli.common import computing, on_cluster, reports
from dpoly.cli.declare import PATH, Topic, option, subcommand
from dpoly.errors import DpolyError
from dpoly.options import Section


@subcommand(Topic.MODELS, "dpoly inspect model.dpoly", "dpoly inspect train.zarr --verify")
@click.argument("path", metavar="STORE|MODEL", type=PATH)
@option(
    "--verify",
    section=Section.COMMON,
    is_flag=True,
    help="Read every chunk of a store, and fail if one is damaged. A model's checksums are always verified.",
)
@option(
    "--top",
    section=Section.COMMON,
    type=click.IntRange(1, 10**6),
    default=15,
    metavar="N",
    help="List at most this many columns, features and pairs of interacting columns.",
    shown_default=15,
)
@on_cluster
@reports
def inspect(path: str, verify: bool, top: int, where: Any, progress: Any) -> dict[str, Any]:
    """Describe a store, a model or a checkpoint.

    A store is read in this process unless one of the cluster options is given.
    """
    from dpoly.engine.connect import Where
    from dpoly.files import filesystem
    from dpoly.jobs.inspect import describe_model, describe_store
    from dpoly.models.model import load_model, model_file
    from dpoly.store.opening import is_store, open_store

    fs, inner = filesystem(model_file(path))
    if fs.isfile(inner) and not is_store(path):
        if where != Where():
            raise DpolyError("A model is inspected without a cluster. Leave the cluster's options out.")
        # A model is a zip file, and every zip file starts with the bytes "PK".
        if fs.head(inner, 2) not in b"PK":
            raise DpolyError(
                f"{path} is neither a store nor a model, or is damaged. `dpoly import` makes a store from data."
            )
        # Loading verifies the checksum of every member of the model's zip file, so --verify has nothing to add.
        result = describe_model(load_model(path), top)
        return {**result, "verified": True} if verify else result
    store = open_store(path)
    with computing(replace(where, workers=0) if where == Where() else where, progress) as backend:
        return describe_store(backend, store, verify, top)
