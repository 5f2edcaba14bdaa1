"""Values as text, and when two texts are the same value."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.errors import DpolyError

# Unless the user lists others, these words stand for a missing target, and `MARKERS` for a missing feature.
MISSING = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?")
MARKERS = (*MISSING, "None", "<NA>", "#NA", "-nan", "-NaN")
EXACT_INTEGERS = 2**53  # Beyond this, float64 does not hold every whole number.


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def decoded(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def as_text(values: pa.Array) -> pa.Array:
    """A whole number has no exponent, NaN is null, and a UUID has its usual form."""
    if getattr(values.type, "extension_name", None) in ("arrow.uuid", "pandas.interval"):
        return pa.array([value and str(value) for value in values.to_pylist()], pa.large_string())
    texts = values.cast(pa.large_string())
    if not pa.types.is_floating(values.type):
        return texts
    numbers = values.cast(pa.float64())
    whole = pc.and_(pc.equal(pc.floor(numbers), numbers), pc.less(pc.abs(numbers), float(EXACT_INTEGERS)))
    digits = pc.if_else(whole, numbers, 0.0).cast(pa.int64()).cast(texts.type)
    return pc.if_else(whole, digits, pc.if_else(pc.is_nan(numbers), None, texts))


def distinct(array: pa.Array, name: str) -> tuple[pa.Array, Any]:
    """The different values of a column as trimmed text, with "" for a gap, and each row's index among them."""
    try:
        if pa.types.is_null(array.type) or isinstance(array.type, pa.BaseExtensionType):
            array = as_text(array)
        if pa.types.is_dictionary(array.type) and len(array.dictionary) > len(array):
            array = array.dictionary_decode()
        encoded = array if pa.types.is_dictionary(array.type) else array.dictionary_encode()
        texts = pc.utf8_trim_whitespace(as_text(encoded.dictionary).fill_null(""))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise DpolyError(
            f"The column {name!r} has the type {array.type}, which is no number, vector, text or date. "
            "Convert or drop it."
        ) from error
    if pa.types.is_floating(encoded.dictionary.type) and matching(texts, r"e\+(1[5-9]|[2-9]\d|\d{3})$").any():
        raise DpolyError(
            f"The column {name!r} holds categories as floats, which have lost the last digits of numbers above "
            "2^53. Give them as text, or as integers of a type that allows gaps, such as pandas's Int64."
        )
    index = encoded.indices.cast(pa.int64()).fill_null(len(texts)).to_numpy()
    return pa.concat_arrays([texts, pa.array([""], texts.type)]), index


def matching(texts: pa.Array, pattern: str) -> Any:
    """A NumPy mask of the texts in which the regular expression is found."""
    if not len(texts):  # This spares compiling the expression, for each of perhaps thousands of columns.
        return np.zeros(0, bool)
    return pc.match_substring_regex(texts, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def among(texts: pa.Array, words: Sequence[str]) -> Any:
    """A NumPy mask of the texts that are empty or one of the words."""
    return pc.is_in(texts, pa.array(["", *words], texts.type)).to_numpy(zero_copy_only=False)


def replaced(texts: pa.Array, *rules: tuple[str, str]) -> pa.Array:
    """The texts after each rule in turn. A rule is a regular expression and its replacement."""
    for pattern, replacement in rules if len(texts) else ():
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def tidy(texts: pa.Array) -> pa.Array:
    """The form in which trimmed texts are kept: accents composed, white space collapsed, and 17 for 17.0."""
    if not (untidy := matching(texts, r"[^ -~]|  |\.0+$")).any():
        return texts
    # Arrow's `utf8_normalize` decomposes accents when asked to compose them, at least up to version 25.
    composed = pa.array(map(tidy_name, texts.filter(untidy).to_pylist()), texts.type)
    return pc.replace_with_mask(texts, pa.array(untidy), replaced(composed, (r"^(-?\d+)\.0+$", r"\1")))


def by_value(texts: pa.Array) -> pa.Array:
    """One text for all spellings of a number, a boolean or a time. It serves where no spelling matches exactly."""
    return replaced(
        texts,
        (r"(?i)^true$", "1"),
        (r"(?i)^false$", "0"),
        (r"^\+?(-?)0*(\d+(\.\d*)?)$", r"\1\2"),
        (r"^(-?\d+\.\d*?)0*$", r"\1"),
        (r"^(-?\d+)\.$", r"\1"),
        (r"^(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d(:\d\d)?)(\.0+)?$", r"\1 \2"),
        (r"^(\d{4}-\d\d-\d\d( \d\d:\d\d)?):00$", r"\1"),
        (r"^(\d{4}-\d\d-\d\d) 00:00$", r"\1"),
    )


def tidy_name(name: str) -> str:
    """The name with its accents composed and its white space collapsed."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def name_key(name: str) -> str:
    """Names match whatever their letter case, their padding, and the way their accents are coded."""
    return tidy_name(name).casefold()


def match_names(wanted: Sequence[str], given: Sequence[str]) -> list[int | None]:
    """The place of each wanted name among the given ones. A name that is there exactly stands in for no other."""
    exact, asked = {name: i for i, name in enumerate(given)}, set(wanted)
    loose = {name_key(name): i for name, i in exact.items() if name not in asked}
    return [exact[name] if name in exact else loose.get(name_key(name)) for name in wanted]


def floats(array: pa.Array) -> Any:
    """An Arrow array as NumPy's float64, with NaN for a null."""
    return np.asarray(array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
