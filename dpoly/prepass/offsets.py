"""Set up a fit's offset, a column that is added to the raw prediction, and check that it is on the right scale."""

import numbers
import re
import warnings
from dataclasses import replace
from typing import Any

from dpoly.columns.number import Number
from dpoly.columns.offset import Offset
from dpoly.columns.text import match_names
from dpoly.columns.vector import Vector
from dpoly.errors import DpolyError
from dpoly.geco.settings import Settings
from dpoly.models.schema import Schema
from dpoly.prepass.columns import MOST_UNNAMED_NUMBERS
from dpoly.prepass.sample import Sample
from dpoly.prepass.survey import Survey
from dpoly.sources.joined import converted
from dpoly.sources.matching import named_column
from dpoly.sources.source import Source

_NAMED_AS_EXPOSURE = re.compile(r"(?i)(?!.*(log|ln)).*(expos|duration|years|months|days|hours|population)")


def with_offset(source: Source, settings: Settings) -> tuple[Source, Settings]:
    """Return the source with the column `settings.offset` marked as the offset, and the settings with its exact name.

    If the columns have no names and the offset is given by position, the settings keep the position, and the
    column is named "offset".
    """
    schema = source.schema
    if schema.offset_place is not None and isinstance(settings.offset, numbers.Integral):
        # The schema comes from the earlier model of a warm start, and already marks the offset.
        return source, settings
    exposures = [name or "" for name in schema.names_in_role("exposure")]
    if match_names([str(settings.offset)], exposures)[0] is not None:
        raise DpolyError(
            f"{settings.offset!r} is the exposure, and as an offset it would count twice. Leave --offset out."
        )
    place = named_column(schema, settings.offset, "offset")
    own = schema.column_at(place) if schema.columns is None else schema.columns[place]
    if not isinstance(own, Number):
        raise DpolyError(f"The offset {own.name!r} is read as {own}, and must hold numbers.")
    if own.name == settings.time:
        raise DpolyError(f"{own.name!r} is the offset, so it cannot also be the time column.")
    by_position = not schema.is_named and isinstance(settings.offset, numbers.Integral)
    offset = Offset(Offset.kind if by_position else own.name, own.missing, own.decimal)
    # Individual columns are stored densely, which would take too much memory for a wide sparse matrix. The
    # features before the offset therefore stay together as one sparse vector column.
    is_wide = source.sparse and place > MOST_UNNAMED_NUMBERS
    if schema.columns is None and place == schema.width - 1 and is_wide and not settings.is_constrained:
        columns: list[Any] = [Vector("X", size=place, sparse=True), offset]
    else:
        columns = [offset if j == place else each for j, each in enumerate(schema.all_columns)]
    if sum(isinstance(each, Offset) for each in columns) > 1:
        raise DpolyError(
            f"The earlier model has another offset than {own.name!r}. Give the same one, or fit afresh."
        )
    source = converted(source, schema.with_columns(columns))
    return source, replace(settings, offset=place if by_position else own.name)


def check_loss_is_given(found: Survey) -> None:
    """Refuse to choose a default loss for a fit with an offset if its targets are counts.

    An offset for counts is usually a logarithm, but the default squared loss would add it as if it were a
    count.
    """
    labels = found.labels if found.mean is not None else None  # Targets that are text have no mean.
    if labels and all(label >= 0 and float(label).is_integer() for label in labels):
        raise DpolyError(
            "The targets are counts, and the scale of the offset depends on the loss. Give --loss poisson if it is a "
            "logarithm, or --loss squared if it is in the targets' units."
        )


def warn_of_an_exposure(schema: Schema, sample: Sample) -> None:
    """Warn if the offset looks like an exposure, such as a duration, whose logarithm the user forgot to take.

    This is for losses with a log link. The signs are that the column is named like an exposure and is always
    positive.
    """
    if (place := schema.offset_place) is None:
        return
    name = schema.all_columns[place].name
    if _NAMED_AS_EXPOSURE.match(name) and (schema.offsets(sample.arrays["X"]) > 0).all():
        warnings.warn(
            f"The offset {name!r} is added to the logarithm of the prediction. If it holds exposures, give their "
            "logarithms, or use it as --exposure.",
            stacklevel=1,
        )
