"""The flags that constrain a model in training, and those that choose its offset when it is used."""

import functools
from typing import Any

import click

from dpoly.cli.common import Command, options
from dpoly.errors import DpolyError

_COLUMNS: dict[str, Any] = {"metavar": "COLUMN", "multiple": True}


def _bands(
    ctx: click.Context, param: click.Parameter, values: tuple[str, ...]
) -> dict[str, list[float]] | None:
    try:
        pairs = [value.rsplit("=", 1) for value in values]
        bands = {column: list(map(float, edges.split(","))) for column, edges in pairs}
    except ValueError:
        raise click.BadParameter("give COLUMN=EDGE,EDGE with a decimal point, such as age=25,40.5.") from None
    if len(bands) < len(values):
        raise click.BadParameter("give the edges of a column once.")
    return bands or None


def constraint_flags(command: Command) -> Command:
    """Passes the flags as the settings `monotonic_cst`, `interaction_cst` and `bands`."""

    @functools.wraps(command)
    def with_constraints(
        increasing: Any, decreasing: Any, pair: Any, no_pairs: bool, **arguments: Any
    ) -> Any:
        for column in set(increasing).intersection(decreasing):
            raise DpolyError(
                f"{column!r} is given as both --increasing and --decreasing. Give it one direction."
            )
        if pair and no_pairs:
            raise DpolyError("Give --pair or --no-pairs, not both.")
        signs = dict.fromkeys(increasing, 1) | dict.fromkeys(decreasing, -1)
        return command(
            monotonic_cst=signs or None, interaction_cst=[] if no_pairs else list(pair) or None, **arguments
        )

    return options(
        click.option(
            "--increasing", **_COLUMNS, help="The prediction never falls as this column rises. Repeatable."
        ),
        click.option(
            "--decreasing", **_COLUMNS, help="The prediction never rises with this column. Repeatable."
        ),
        click.option(
            "--pair",
            nargs=2,
            metavar="A B",
            multiple=True,
            help="Only the columns of such a pair act together. Repeatable.",
        ),
        click.option("--no-pairs", is_flag=True, help="No columns act together: the model is additive."),
        click.option(
            "--bands",
            metavar="COLUMN=EDGE,...",
            multiple=True,
            callback=_bands,
            help="Give a column a step curve. An edge belongs to the band above it. Repeatable.",
        ),
    )(with_constraints)


offset_flags = options(
    click.option(
        "--offset", metavar="COLUMN", help="Take the model's offset from this column [the one of training]."
    ),
    click.option("--no-offset", is_flag=True, help="Take 0 for the model's offset."),
)


def with_chosen_offset(model: Any, offset: str | None, no_offset: bool, by_position: bool = True) -> Any:
    """The model as `offset_flags` ask for it. Columns without names are read `by_position`, except in a query."""
    if offset is not None and no_offset:
        raise DpolyError("Give --offset or --no-offset, not both.")
    if offset is None and not no_offset:
        return model
    chosen = model.with_offset_from(offset)
    if offset is not None and by_position and not model.schema.is_named:
        raise DpolyError(
            "The model's columns have no names, so its offset is the column at position "
            f"{model.schema.offset_place}. Leave --offset out."
        )
    return chosen
