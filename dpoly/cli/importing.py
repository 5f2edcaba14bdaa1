"""dpoly import, and the options for reading files, which other commands share."""

import codecs
import functools
import re
from collections.abc import Callable
from typing import Any

import click

from dpoly.cli.common import READING, Command, choice, given, on_running_cluster, options, overwrite, reports
from dpoly.errors import DpolyError


def _separator(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    value = {"tab": "\t", "\\t": "\t", "space": " "}.get(str(value).lower(), value)
    if value is not None and (len(value) != 1 or not value.isascii() or value in '"\r\n'):
        raise click.BadParameter("give one ASCII character, or tab, or space.")
    return value


def _encoding(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    try:
        "".encode(value or "utf-8")
        return value and codecs.lookup(value).name
    except LookupError:
        raise click.BadParameter(f"{value!r} is no text encoding. Try cp1252 or utf-16.") from None


def image_size(ctx: click.Context, param: click.Parameter, value: str | None) -> tuple[int, int] | None:
    if value is not None and not (match := re.fullmatch(r"([1-9]\d*)[x×X]([1-9]\d*)", value)):
        raise click.BadParameter("give HEIGHTxWIDTH, such as 64x48.")
    return None if value is None else (int(match[1]), int(match[2]))  # type: ignore[index]


_COLUMN, _COLUMNS = {"metavar": "COLUMN"}, {"metavar": "COLUMN", "multiple": True}
_READING: dict[str, dict[str, Any]] = {
    "--features": {
        **_COLUMNS,
        "help": "Read only this column, or this array of a zarr group or .npz. Repeatable [all].",
    },
    "--target": {
        **_COLUMNS,
        "help": "What to predict: a name, or a position from 0 (-1 is the last). Repeatable.",
    },
    "--weight": {**_COLUMN, "help": "Each row's weight."},
    "--exposure": {
        **_COLUMN,
        "help": "The time or size that a count is for. The target becomes a rate, weighted by this.",
    },
    "--skip-missing-target": {
        "flag_value": True,
        "default": None,
        "help": "Leave out and count rows without a target.",
    },
    "--group": {**_COLUMN, "help": "Rows with one value stay on one side of any split."},
    "--id": {**_COLUMN, "help": "No feature, but kept, for `predict --id`."},
    "--drop": {**_COLUMNS, "help": "Leave a column out. Repeatable."},
    "--format": {
        "type": choice(
            "csv", "excel", "jsonl", "parquet", "feather", "orc", "delta", "zarr", "array", "libsvm", "images"
        ),
        "help": "[by the file's name]",
    },
    "--sheet": {
        "multiple": True,
        "metavar": "NAME",
        "help": "The sheet of a workbook to read. Repeatable [the only one with the table].",
    },
    "--header/--no-header": {
        "default": None,
        "help": "Whether the first row of a text table or a sheet has names [yes].",
    },
    "--skip-lines": {
        "type": click.IntRange(0, 10**5),
        "metavar": "N",
        "help": "Lines above the table [any title].",
    },
    "--separator": {"callback": _separator, "metavar": "CHAR", "help": "Or tab, or space [detected]."},
    "--decimal": {
        "type": choice(".", ","),
        "help": "The decimal mark; the other groups thousands [detected].",
    },
    "--date-order": {
        "type": choice("day", "month"),
        "help": "What comes first in 01/02/2024 [what the dates show].",
    },
    "--encoding": {"callback": _encoding, "metavar": "NAME", "help": "[utf-8]"},
    "--missing": {
        "multiple": True,
        "metavar": "TEXT",
        "help": "What means missing, beside nothing. Repeatable [NA, ?, ...].",
    },
    "--index-base": {
        "type": click.IntRange(0, 1),
        "metavar": "0|1",
        "help": "libsvm's first index [0 if one occurs].",
    },
    "--image-size": {
        "callback": image_size,
        "metavar": "HxW",
        "help": "Resize images to this height and width.",
    },
    "--image-features": {
        "type": choice("pixels", "grey", "rgb", "hog"),
        "help": "[pixels: rgb if they have colour]",
    },
}
_ENCODING: dict[str, dict[str, Any]] = {
    "--text": {**_COLUMNS, "help": "Treat a column of numbers as text. Repeatable."},
    "--date": {
        **_COLUMNS,
        "help": "Read a column as dates, even if most of its cells are something else. Repeatable.",
    },
    "--impute": {
        "flag_value": True,
        "default": None,
        "help": "Have fits fill missing numbers with the column's mean, unless they ask for curves.",
    },
    "--max-categories": {
        "type": click.IntRange(1, 2_000_000),
        "metavar": "N",
        "help": "The most values that a text column keeps. The rest are pooled.",
    },
    "--min-count": {
        "type": click.IntRange(1),
        "metavar": "N",
        "help": "Pool the values that occur less often [2, in a column of over 100 values].",
    },
    "--tags": {**_COLUMNS, "help": "Each cell holds any number of values. Repeatable."},
    "--tag-separator": {"callback": _separator, "metavar": "CHAR", "help": "What is between them [|]."},
    "--hash": {**_COLUMNS, "help": "Hash a column's values, and keep no vocabulary. Repeatable."},
    "--hash-buckets": {
        "type": click.IntRange(2, 2**24),
        "metavar": "N",
        "help": "For each such column [262144].",
    },
    "--letter-case": {"type": choice("merge", "keep"), "help": "Whether Red and red are one value or two."},
    "--width": {
        "type": click.IntRange(1, 2**24),
        "metavar": "N",
        "help": "libsvm's number of features [the last index].",
    },
}


def _reading(flags: dict[str, dict[str, Any]]) -> Callable[[Command], Command]:
    """Adds these options, and passes them as `reading`."""
    names = [flag.partition("/")[0][2:].replace("-", "_") for flag in flags]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_reading(**arguments: Any) -> Any:
            from dpoly.readers.stream import Options

            reading = Options(**given({name: arguments.pop(name) for name in names}))
            click.get_current_context().meta[READING] = reading.given()
            return command(reading=reading, **arguments)

        return options(*(click.option(flag, **kwargs) for flag, kwargs in flags.items()))(with_reading)

    return decorate


def reads_data(trains: bool = False, without: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """For a command whose DATA may be files. Passes a `reader`. It goes below `reports`."""
    flags = {
        flag: kwargs
        for flag, kwargs in (_READING | _ENCODING if trains else _READING).items()
        if flag[2:] not in without
    }

    def decorate(command: Command) -> Command:
        @_reading(flags)
        @click.option(
            "--scratch", metavar="DIR", help="Where to import files to, for the time of the command."
        )
        @functools.wraps(command)
        def with_reader(reading: Any, scratch: str | None, **arguments: Any) -> Any:
            from dpoly.files import absolute
            from dpoly.jobs.reader import Reader

            data = [arguments["data"]] if isinstance(arguments["data"], str) else arguments["data"]
            if arguments.get("output") and absolute(arguments["output"]) in map(absolute, data):
                raise DpolyError("The output would replace the data. Give it another name.")
            with Reader(reading, scratch, arguments["progress"].status, arguments["where"]) as reader:
                return command(reader=reader, **arguments)

        return with_reader

    return decorate


@click.command("import")
@click.argument("sources", metavar="SOURCE...", nargs=-1, required=True)
@click.argument("store")
@_reading(_READING | _ENCODING)
@click.option("--no-target", is_flag=True, help="The rows have nothing to predict.")
@click.option("--like", metavar="STORE|MODEL", help="Read the columns as the kinds that they were for this.")
@click.option("--test", metavar="STORE", help="Hold some rows, or whole groups, out to this store.")
@click.option(
    "--test-fraction", type=click.FloatRange(0, 1, True, True), metavar="F", help="Their share [0.2]."
)
@click.option(
    "--time",
    metavar="COLUMN",
    help="Hold out the latest rows by this column, for --test and for a fit's validation.",
)
@click.option("--seed", type=click.IntRange(0), metavar="N", help="Of that split [0].")
@click.option(
    "--dtype",
    type=choice("int8", "float32", "float64"),
    help="Of the stored features; int8 rounds each column to 256 levels [what loses nothing].",
)
@click.option("--workers", type=click.IntRange(0, 512), metavar="N", help="Threads that parse [one a core].")
@overwrite
@on_running_cluster
@reports
def import_files(
    sources: tuple[str, ...],
    store: str,
    reading: Any,
    no_target: bool,
    like: str | None,
    workers: int | None,
    where: Any,
    progress: Any,
    **storing: Any,
) -> dict[str, Any]:
    """Make a store from tables, arrays or folders of images.

    It reads CSV, Excel, JSON lines, Parquet, Feather, ORC, Delta, zarr, .npy, .npz, libsvm and IDX.
    A SOURCE is a file, a folder, a glob or a URL. With a scheduler, its workers import large inputs.
    """
    from dpoly.files import overlap
    from dpoly.ingest.write import Target
    from dpoly.jobs import reader
    from dpoly.readers.stream import Request
    from dpoly.store.drafts import check_store_target

    if not storing["test"] and (storing["test_fraction"] or storing["seed"] is not None):
        raise DpolyError("--test-fraction and --seed choose rows to hold out. Name their store with --test.")
    if storing["time"] is not None and storing["seed"] is not None:
        raise DpolyError(
            "With --time the test rows are the latest ones, so no seed chooses them. Leave --seed out."
        )
    if workers is not None and (where.scheduler or where.scheduler_file):
        raise DpolyError("--workers sets the threads of this process. Leave it out to import on the cluster.")
    if no_target and reading.target:
        raise DpolyError("Give --target or --no-target, not both.")
    if storing["test"] and overlap(storing["test"], store):
        raise DpolyError("The test store needs a place of its own, outside the other.")
    for location in filter(None, (store, storing["test"])):
        check_store_target(location, storing["overwrite"])
    target = Target(
        store, no_target=no_target, threads=None if workers is None else max(workers, 1), **given(storing)
    )
    template = reader.open_like(like) if like else None
    request = Request([], reading, reader.schema_of(template), not no_target)
    summary = reader.import_files(
        sources, request, target, progress.status, where if workers is None else None
    )
    return {"store": store, "test_store": storing["test"], **summary}
