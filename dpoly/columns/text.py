"""Helpers for Arrow arrays of text: conversion, pattern matching, and the normalisation of values and names."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.errors import DpolyError

# The default texts that mean a missing value: `MISSING` in a target or group, and the longer `MARKERS` in a
# feature. The option --missing replaces both.
MISSING = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "?")
MARKERS = (*MISSING, "None", "<NA>", "#NA", "-nan", "-NaN")
# Above this magnitude, float64 cannot represent every integer.
EXACT_INTEGERS = 2**53


def exceeds_exact_integers(array: Any) -> bool:
    """Whether a numeric Arrow array has a value, of either sign, whose magnitude is `EXACT_INTEGERS` or more."""
    return any(abs(end or 0) >= EXACT_INTEGERS for end in pc.min_max(array).as_py().values())


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def decoded(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def as_text(values: pa.Array) -> pa.Array:
    """Converts an Arrow array to strings.

    A whole float is written as an integer without an exponent, NaN becomes null, and a UUID gets its
    hyphenated form.
    """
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
    """Dictionary-encodes a column as trimmed text. Returns the texts, and each row's index into them.

    A null is given the text "". `name` is the column's name, for error messages.
    """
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
    # Returning early avoids compiling the expression, whose cost adds up over thousands of columns.
    if not len(texts):
        return np.zeros(0, bool)
    return pc.match_substring_regex(texts, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def among(texts: pa.Array, words: Sequence[str]) -> Any:
    """A NumPy mask of the texts that are empty or one of the words."""
    return pc.is_in(texts, pa.array(["", *words], texts.type)).to_numpy(zero_copy_only=False)


def replaced(texts: pa.Array, *rules: tuple[str, str]) -> pa.Array:
    """Applies each rule, a pair (regular expression, replacement), to all the texts in turn."""
    for pattern, replacement in rules if len(texts) else ():
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def tidy(texts: pa.Array) -> pa.Array:
    """Normalises trimmed texts to the form in which categories are stored.

    Accents are composed (Unicode NFC), runs of white space become one space, and "17.0" becomes "17".
    """
    if not (untidy := matching(texts, r"[^ -~]|  |\.0+$")).any():
        return texts
    # Python does the normalisation, because Arrow's `utf8_normalize` decomposes accents when it is asked to
    # compose them, at least up to version 25.
    composed = pa.array(map(tidy_name, texts.filter(untidy).to_pylist()), texts.type)
    return pc.replace_with_mask(texts, pa.array(untidy), replaced(composed, (r"^(-?\d+)\.0+$", r"\1")))


def by_value(texts: pa.Array) -> pa.Array:
    """Rewrites numbers, booleans and timestamps in a canonical spelling, so that "+01.50" equals "1.5".

    This is the fallback for matching a value to a category when no category has exactly its spelling.
    """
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
    """The key by which column names are compared. It ignores letter case, extra white space and Unicode composition."""
    return tidy_name(name).casefold()


def match_names(wanted: Sequence[str], given: Sequence[str]) -> list[int | None]:
    """The index in `given` of each `wanted` name, or None where it is absent.

    An exact match is preferred, and otherwise names are compared by `name_key`. A given name that exactly
    matches one wanted name is never used as the loose match of another.
    """
    exact, asked = {name: i for i, name in enumerate(given)}, set(wanted)
    loose = {name_key(name): i for name, i in exact.items() if name not in asked}
    return [exact[name] if name in exact else loose.get(name_key(name)) for name in wanted]


def floats(array: pa.Array) -> Any:
    """An Arrow array as NumPy's float64, with NaN for a null."""
    return np.asarray(array.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
