"""The flags that constrain a model in training, and the flags that choose a trained model's offset column.

An offset is a column of the data that is added to the raw prediction as it is, without a learned weight.
"""

import functools
from typing import Any

import click

from dpoly.cli.common import Command, options
from dpoly.cli.declare import option
from dpoly.errors import DpolyError
from dpoly.options import Section

_option = functools.partial(option, section=Section.CONSTRAINTS)


def _bands(
    ctx: click.Context, param: click.Parameter, values: tuple[str, ...]
) -> dict[str, list[float]] | None:
    """Parses the values of --bands, each COLUMN=EDGE,EDGE, into a list of edges for each column."""
    try:
        pairs = [value.rsplit("=", 1) for value in values]
        bands = {column: list(map(float, edges.split(","))) for column, edges in pairs}
    except ValueError:
        raise click.BadParameter("give COLUMN=EDGE,EDGE with a decimal point, such as age=25,40.5.") from None
    if len(bands) < len(values):
        raise click.BadParameter("give the edges of a column once.")
    return bands or None


def constraint_flags(command: Command) -> Command:
    """Adds the constraint flags, and passes them as the settings `monotonic_cst`, `interaction_cst` and `bands`."""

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
        _option(
            "--increasing",
            metavar="COLUMN",
            multiple=True,
            help="Constrain the prediction never to fall as this column rises.",
        ),
        _option(
            "--decreasing",
            metavar="COLUMN",
            multiple=True,
            help="Constrain the prediction never to rise as this column rises.",
        ),
        _option(
            "--pair",
            nargs=2,
            metavar="A B",
            multiple=True,
            help="Allow the columns A and B to interact, and forbid every interaction that is not listed in this way.",
        ),
        _option(
            "--no-pairs",
            is_flag=True,
            help="Forbid all interactions between columns, so the model is additive.",
        ),
        _option(
            "--bands",
            metavar="COLUMN=EDGE,...",
            multiple=True,
            callback=_bands,
            help="Make a column's effect a step function that changes at these edges, such as age=25,40. A value on an "
            "edge belongs to the band above the edge.",
        ),
    )(with_constraints)


offset_flags = options(
    option(
        "--offset",
        section=Section.OFFSET,
        metavar="COLUMN",
        help="For a model that was trained with an offset, read the offset from this column.",
        shown_default="the column used in training",
    ),
    option(
        "--no-offset",
        section=Section.OFFSET,
        is_flag=True,
        help="For a model that was trained with an offset, use an offset of 0 for every row.",
    ),
)


def with_chosen_offset(model: Any, offset: str | None, no_offset: bool, by_position: bool = True) -> Any:
    """The model with its offset read from the column `offset`, or set to 0 if `no_offset`.

    `by_position` says that a model whose columns have no names finds them by position, so that naming another offset
    column is an error. `dpoly export` turns that off, because an SQL query refers to every column by name.
    """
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
