"""Decides whether a target or group column is read as text or as numbers, and lists a text target's classes."""

from dataclasses import replace

from dpoly.columns.categorical import merged_spellings
from dpoly.columns.infer import kind_of
from dpoly.columns.number import Number, is_boolean
from dpoly.columns.profile import Profile
from dpoly.columns.text import MISSING, among, is_list, is_text, matching
from dpoly.errors import DpolyError
from dpoly.ingest.catalog import Catalog
from dpoly.prepass.survey import MAX_CLASSES
from dpoly.readers.stream import Request

BOOLEANS = ("false", "true")


def holds_labels(catalog: Catalog, role: str, places: list[int], request: Request) -> bool:
    """Whether the columns at `places`, which have the given role, hold labels that must not be parsed as numbers.

    This is always true for an id, never for a weight or exposure, and for a target or group depends on the
    values.
    """
    header, hints, found = catalog.header, request.hints(), []
    for i in places:
        profile = replace(catalog.profiles[i], categorical=False)
        # A target or group with an integer type is stored as integers, without rounding. So very large values
        # are no reason to read it as text, and only its types are considered.
        if profile.long:
            profile = Profile(profile.types)
        if profile.size or any(map(is_list, profile.types)):
            raise DpolyError(
                f"The {header.describe(i)} holds lists, and the {role} must have one value a row. Give each entry "
                "a column of its own."
            )
        found.append(
            i in map(header.find, request.options.text)
            or kind_of(profile, hints) is not Number
            or any(map(is_text, profile.types))
            and not profile.separator
            or matching(profile.common(())[0], r"^-?\d{16,}$").any()
            or is_boolean(profile, hints)
            and len(places) == 1
        )
    if role == "target" and request.like is not None:
        return request.like.reading.get("labels") is not None
    if role == "target" and len(places) > 1 and any(found):
        raise DpolyError(
            "Several targets must all be numbers, or true and false. To classify, give one --target."
        )
    return role == "id" or role in ("target", "group") and any(found)


def labels_of(catalog: Catalog, column: int, request: Request, only_check: bool = False) -> tuple[str, ...]:
    """The sorted class names of a text target, from the values that its profile has counted so far.

    More than `MAX_CLASSES` classes raise an error. With `only_check`, spellings that differ in letter case
    are not merged, and the limit is four times as high; this is a cheap check while counting is still under
    way.
    """
    name, hints = catalog.header.name(column), request.hints()
    values, counts = catalog.profiles[column].texts.most_frequent(4 * MAX_CLASSES + 1)
    present = ~among(values, MISSING if hints.missing is None else hints.missing)
    if not only_check:
        values = merged_spellings(name, values.filter(present), counts[present], hints.letter_case)[0]
    if len(values) > MAX_CLASSES * (4 if only_check else 1):
        raise DpolyError(
            f"The target, column {name!r}, is text with more than {MAX_CLASSES} classes. Choose another --target."
        )
    labels = tuple(sorted(values.to_pylist(), key=str.casefold))
    words = set(map(str.casefold, labels))
    return BOOLEANS if words & set(BOOLEANS) and words <= {*BOOLEANS, "0", "1"} else labels
