"""The command `dpoly import`, and the options for reading files, which every command that takes data shares."""

import codecs
import functools
import re
from collections.abc import Callable
from typing import Any

import click

from dpoly.cli.common import READING, Command, choice, given, on_running_cluster, options, overwrite, reports
from dpoly.cli.declare import FOLDER, PATH, Topic, option, subcommand, suggests
from dpoly.errors import DpolyError
from dpoly.options import Section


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
    """Parses HEIGHTxWIDTH into (height, width)."""
    if value is not None and not (match := re.fullmatch(r"([1-9]\d*)[x×X]([1-9]\d*)", value)):
        raise click.BadParameter("give HEIGHTxWIDTH, such as 64x48.")
    return None if value is None else (int(match[1]), int(match[2]))  # type: ignore[index]


def _in_section(section: Section, flags: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {flag: {**attributes, "section": section} for flag, attributes in flags.items()}


_COLUMN, _COLUMNS = {"metavar": "COLUMN"}, {"metavar": "COLUMN", "multiple": True}
_SWITCH = {"flag_value": True, "default": None}
_SEPARATOR = {"callback": _separator, "metavar": "CHAR", "shell_complete": suggests(["tab", "space"])}
# Each of the next three tables maps a flag to the arguments of `option`. A flag sets the field of the same name in
# `readers.stream.Options`. The flags in this table say what each column is for.
_ROLES: dict[str, dict[str, Any]] = {
    "--target": {
        **_COLUMNS,
        "help": "Use this column as the target to predict. Give its name, or its position from 0 (-1 is the last).",
    },
    "--features": {
        **_COLUMNS,
        "help": "Use this column, or this array of a zarr group or an .npz file, as a feature, and ignore those that "
        "are not named.",
        "shown_default": "every column without another role",
    },
    "--drop": {**_COLUMNS, "help": "Ignore this column."},
    "--id": {
        **_COLUMN,
        "help": "Keep this column as the rows' identifier for `dpoly predict --id`, not as a feature.",
    },
    "--weight": {**_COLUMN, "help": "Weight each row by its value in this column."},
    "--exposure": {
        **_COLUMN,
        "help": "Divide the target by this column, such as the time over which a count was observed, and weight each "
        "row by it. The model then predicts a rate.",
    },
    "--group": {
        **_COLUMN,
        "help": "Keep the rows that share a value of this column on the same side of every validation or test split.",
    },
    "--skip-missing-target": {
        **_SWITCH,
        "help": "Skip the rows whose target is missing, and report their number.",
    },
}
# The flags in this table say how a file is parsed.
_PARSING: dict[str, dict[str, Any]] = {
    "--format": {
        "type": choice(
            "csv", "excel", "jsonl", "parquet", "feather", "orc", "delta", "zarr", "array", "libsvm", "images"
        ),
        "help": "Read the files in this format.",
        "shown_default": "detected from the file's name",
    },
    "--sheet": {
        "multiple": True,
        "metavar": "NAME",
        "help": "Read this sheet of a workbook.",
        "shown_default": "the only sheet that holds the table",
    },
    "--header/--no-header": {
        "default": None,
        "help": "Say whether the first row of a text table or a sheet holds the column names.",
        "shown_default": "--header",
    },
    "--skip-lines": {
        "type": click.IntRange(0, 10**5),
        "metavar": "N",
        "help": "Skip this many lines above the table.",
        "shown_default": "any title lines that are detected",
    },
    "--separator": {
        **_SEPARATOR,
        "help": "Split the lines of a text table at this character. The words tab and space are also accepted.",
        "shown_default": "detected",
    },
    "--decimal": {
        "type": choice(".", ","),
        "help": "Read this character as the decimal mark, and the other one as the thousands separator.",
        "shown_default": "detected",
    },
    "--date-order": {
        "type": choice("day", "month"),
        "help": "Say whether the day or the month comes first in a date such as 01/02/2024.",
        "shown_default": "detected from the dates",
    },
    "--encoding": {
        "callback": _encoding,
        "metavar": "NAME",
        "help": "Decode text files with this character encoding, such as cp1252.",
        "shown_default": "utf-8",
    },
    "--missing": {
        "multiple": True,
        "metavar": "TEXT",
        "help": "Read this text as a missing value, in place of the default list. An empty cell is always missing.",
        "shown_default": "NA, N/A, NaN, NULL, ? and similar",
    },
    "--index-base": {
        "type": click.IntRange(0, 1),
        "metavar": "0|1",
        "help": "Say whether the feature indices of a libsvm file start at 0 or at 1.",
        "shown_default": "0 if the index 0 occurs, and otherwise 1",
    },
    "--image-size": {
        "callback": image_size,
        "metavar": "HxW",
        "help": "Resize every image to this height and width in pixels, such as 64x48.",
    },
    "--image-features": {
        "type": choice("pixels", "grey", "rgb", "hog"),
        "help": "Turn an image into its grey values, its RGB values, or its histograms of oriented gradients (hog). "
        "The choice pixels means rgb if the images have colour, and otherwise grey.",
        "shown_default": "pixels",
    },
}
# The flags in this table say how columns become features. A trained model has already fixed that, so only the
# commands that import or train take them.
_ENCODING: dict[str, dict[str, Any]] = {
    "--text": {
        **_COLUMNS,
        "help": "Treat this column as categories, even if its values look like numbers or dates.",
    },
    "--date": {**_COLUMNS, "help": "Read this column as dates, even if most of its cells are not dates."},
    "--impute": {
        **_SWITCH,
        "help": "Have a fit replace each missing number by its column's mean, unless the fit is asked for curves.",
    },
    "--max-categories": {
        "type": click.IntRange(1, 2_000_000),
        "metavar": "N",
        "help": "Keep only the N most frequent values of each text column, and pool the others into one category.",
    },
    "--min-count": {
        "type": click.IntRange(1),
        "metavar": "N",
        "help": "Pool the values of a text column that occur fewer than N times into one category.",
        "shown_default": "2 in a column of over 100 different values",
    },
    "--tags": {
        **_COLUMNS,
        "help": "Read each cell of this column as a list of categories, such as news|sport.",
    },
    "--tag-separator": {
        **_SEPARATOR,
        "help": "Split the cells of a --tags column at this character.",
        "shown_default": "|",
    },
    "--hash": {
        **_COLUMNS,
        "help": "Hash this column's values into buckets, so that no list of the values is kept.",
    },
    "--hash-buckets": {
        "type": click.IntRange(2, 2**24),
        "metavar": "N",
        "help": "Use this many buckets for each --hash column.",
        "shown_default": 262144,
    },
    "--letter-case": {
        "type": choice("merge", "keep"),
        "help": "Merge values that differ only in letter case, such as Red and red, or keep them apart.",
        "shown_default": "merge, except in hashed columns and for values that look like codes",
    },
    "--width": {
        "type": click.IntRange(1, 2**24),
        "metavar": "N",
        "help": "Give the rows of a libsvm file this many features.",
        "shown_default": "enough for the highest index",
    },
}
_FLAGS_TO_APPLY = _in_section(Section.ROLES, _ROLES) | _in_section(Section.PARSING, _PARSING)
# Importing or training on a table nearly always needs --target, so there it is listed among the common options.
_FLAGS_TO_TRAIN = (
    _FLAGS_TO_APPLY
    | _in_section(Section.ENCODING, _ENCODING)
    | _in_section(Section.COMMON, {"--target": _ROLES["--target"]})
)


def _reading(flags: dict[str, dict[str, Any]]) -> Callable[[Command], Command]:
    """A decorator that adds these flags, and passes their values to the command as one `reading` object."""
    names = [flag.partition("/")[0][2:].replace("-", "_") for flag in flags]

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_reading(**arguments: Any) -> Any:
            from dpoly.readers.stream import Options

            reading = Options(**given({name: arguments.pop(name) for name in names}))
            click.get_current_context().meta[READING] = reading.given()
            return command(reading=reading, **arguments)

        return options(*(option(flag, **kwargs) for flag, kwargs in flags.items()))(with_reading)

    return decorate


def reads_data(trains: bool = False, without: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """A decorator for a command whose DATA may be files. It adds the reading flags, and passes a `reader`.

    `trains` also adds the flags that encode columns, and `without` names flags to leave out. The decorator must be
    written below `on_cluster` and `reports`, because the reader needs their `where` and `progress`.
    """
    flags = {
        flag: kwargs
        for flag, kwargs in (_FLAGS_TO_TRAIN if trains else _FLAGS_TO_APPLY).items()
        if flag[2:] not in without
    }

    def decorate(command: Command) -> Command:
        @_reading(flags)
        @option(
            "--scratch",
            section=Section.PARSING,
            type=FOLDER,
            metavar="DIR",
            help="Import the files to a temporary store in this folder, which all workers must be able to read. The "
            "store is deleted when the command ends.",
            shown_default="the system's temporary folder",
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


@subcommand(
    Topic.MAIN,
    "dpoly import table.csv train.zarr --target label --test test.zarr",
    "dpoly import 'logs/*.parquet' clicks.zarr --target click --hash user --tags topics",
    name="import",
)
@click.argument("sources", metavar="SOURCE...", type=PATH, nargs=-1, required=True)
@click.argument("store", type=PATH)
@_reading(_FLAGS_TO_TRAIN)
@option(
    "--no-target", section=Section.COMMON, is_flag=True, help="Import rows that have no target to predict."
)
@option(
    "--like",
    section=Section.COMMON,
    type=PATH,
    metavar="STORE|MODEL",
    help="Give the columns the same roles and kinds, such as number or category, as in this store or model.",
)
@option(
    "--test",
    section=Section.TEST_SPLIT,
    type=FOLDER,
    metavar="STORE",
    help="Hold out some rows, or whole groups with --group, and write them to this second store.",
)
@option(
    "--test-fraction",
    section=Section.TEST_SPLIT,
    type=click.FloatRange(0, 1, True, True),
    metavar="F",
    help="Hold out this fraction of the rows for --test.",
    shown_default=0.2,
)
@option(
    "--time",
    section=Section.TEST_SPLIT,
    metavar="COLUMN",
    help="Hold out the latest rows by this column and not random ones, both for --test and for a fit's validation.",
)
@option(
    "--seed",
    section=Section.TEST_SPLIT,
    type=click.IntRange(0),
    metavar="N",
    help="Seed the random choice of the test rows with this number.",
    shown_default=0,
)
@option(
    "--dtype",
    section=Section.ENCODING,
    type=choice("int8", "float32", "float64"),
    help="Store the features in this type. The type int8 rounds each column to 256 levels.",
    shown_default="a type that loses no precision",
)
@option(
    "--workers",
    section=Section.CLUSTER,
    type=click.IntRange(0, 512),
    metavar="N",
    help="Parse the files with this many threads in this process.",
    shown_default="one for each core",
)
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
    """Convert tables, arrays or folders of images to a store.

    A store is a folder of zarr arrays, which the other commands read without parsing the files again. A SOURCE is a
    file, a folder, a glob or a URL. The formats are CSV, Excel, JSON lines, Parquet, Feather, ORC, Delta, zarr, .npy,
    .npz, libsvm and IDX. If a scheduler is given, its workers import large inputs.
    """
    from dpoly.files import overlap
    from dpoly.ingest.write import Destination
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
    target = Destination(
        store, no_target=no_target, threads=None if workers is None else max(workers, 1), **given(storing)
    )
    template = reader.open_like(like) if like else None
    request = Request([], reading, reader.schema_of(template), not no_target)
    summary = reader.import_files(
        sources, request, target, progress.status, where if workers is None else None
    )
    return {"store": store, "test_store": storing["test"], **summary}
