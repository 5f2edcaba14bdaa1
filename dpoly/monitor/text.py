"""Formatting a command's result as plain text."""

from typing import Any


def as_text(result: dict[str, Any], indent: str = "") -> str:
    """The result with one line for each value.

    A nested dictionary is indented, a list of dictionaries becomes a table, and a value of None is left out.
    """
    lines, width = [], max(map(len, result), default=0)
    for key, value in result.items():
        label = f"{indent}{_plain(key):<{width}}"
        if isinstance(value, dict):
            lines += [label.rstrip(), as_text(value, indent + "  ")]
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            lines += [label.rstrip(), *(f"{indent}  {row}" for row in _table(value))]
        elif value is not None:
            lines.append(f"{label}  {_plain(value)}")
    return "\n".join(lines)


def _table(rows: list[dict[str, Any]]) -> list[str]:
    cells = [list(rows[0]), *([_plain(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in cells
    ]


def _plain(value: Any) -> str:
    """A value as text, with control characters escaped so that the data cannot control the terminal."""
    if isinstance(value, list | tuple):
        return ", ".join(map(_plain, value)) if value else "none"
    if isinstance(value, float):
        return f"{value:.5g}"
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))
