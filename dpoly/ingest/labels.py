"""Whether a target or a group is text, which must come back as it was written, and the classes of such a target."""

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
    """Otherwise the columns of this role are read as numbers."""
    header, hints, found = catalog.header, request.hints(), []
    for i in places:
        profile = replace(catalog.profiles[i], categorical=False)
        if profile.long:  # Typed integers keep their digits here.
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
            or matching(profile.common(())[0], r"^\d{16,}$").any()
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
    """The classes that the column's profile has counted so far. Refuses too many."""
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
