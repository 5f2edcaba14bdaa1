"""Photographs of people with their boxes, and of backgrounds with nobody in them."""

import csv
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from dpoly.errors import DpolyError

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".gif"}
CORNERS = ("xmin", "ymin", "xmax", "ymax")
LABEL_COLUMNS = ("label", "class", "category", "name")
Find = Callable[[str, str], Any]  # From a name and where it stands, this gives the image, or None.
# These are an image's name and corners, where they stand, and whether to ignore them.
Row = tuple[list[str], str, bool]


@dataclass(frozen=True)
class Person:
    image: Path
    box: tuple[float, float, float, float]  # xmin, ymin, xmax, ymax
    ignored: bool = False  # If true, it is no example, and finding it is no mistake.


@dataclass(frozen=True)
class Scenes:
    people: list[Person]
    backgrounds: list[Path]
    ignored: list[Person] = field(default_factory=list)

    @property
    def images(self) -> list[Path]:
        return sorted({person.image for person in self.people}) + self.backgrounds


def images_in(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    return sorted(
        path for path in found if not any(p.startswith(".") for p in path.relative_to(folder).parts)
    )


def read_scenes(folder: Path, kind: str | None = None) -> Scenes:
    """One split: `people/`, `backgrounds/`, and boxes in `boxes.csv` or in Pascal VOC files, of that `kind`."""
    backgrounds = images_in(folder / "backgrounds")
    if not backgrounds:
        raise DpolyError(
            f"Found no images in {folder / 'backgrounds'}. The folders train/ and test/ each need people/, "
            "backgrounds/, and boxes.csv or Pascal VOC XML files."
        )
    boxes = read_boxes(folder, kind, partial(_find, folder))
    if not (people := [person for person in boxes if not person.ignored]):
        raise DpolyError(
            f"Found no boxes in {folder}. Add boxes.csv, or Pascal VOC XML files with the object {kind or 'person'!r}."
        )
    ignored = [person for person in boxes if person.ignored]
    return Scenes(sorted(people, key=lambda person: (person.image, person.box)), backgrounds, ignored)


def _find(folder: Path, name: str, where: str) -> Path:
    if found := next((path for path in (folder / name, folder / "people" / name) if path.is_file()), None):
        return found
    raise DpolyError(f"{where}: there is no image {name!r} in {folder}. Correct the name.")


def read_boxes(path: Path, kind: str | None, find: Find) -> list[Person]:
    """The boxes in a table, in a Pascal VOC file, or in a folder of those."""
    path = path / "boxes.csv" if (path / "boxes.csv").is_file() else path
    if path.is_file() and path.suffix.lower() != ".xml":
        rows = _read_csv(path, kind)
    else:
        files = (
            [path]
            if path.is_file()
            else sorted(file for file in path.rglob("[!.]*") if file.suffix.lower() == ".xml")
        )
        rows = [row for file in files for row in _read_voc(file, kind or "person")]
    found = (
        (find(fields[0].strip().replace("\\", "/"), where), _box(fields[1:], where), ignored)
        for fields, where, ignored in rows
    )
    return [Person(image, box, ignored) for image, box, ignored in found if image is not None]


def by_image(people: Iterable[Person]) -> dict[Any, list[Any]]:
    """An image that has no box gives an empty list."""
    boxes = defaultdict(list)
    for person in people:
        boxes[person.image].append(person.box)
    return boxes


def _read_csv(path: Path, kind: str | None) -> list[Row]:
    wanted = ("image", *CORNERS)
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise DpolyError(f"{path} is not UTF-8 text ({error.reason}). Save it as CSV UTF-8.") from error
    for start, line in enumerate(lines):
        for separator in ",;\t|":
            names = [
                re.sub(r"[\s_]", "", name.lower()) for name in next(csv.reader([line], delimiter=separator))
            ]
            if set(wanted) <= set(names):
                label = next((name for name in LABEL_COLUMNS if name in names), None)
                if kind and not label:
                    raise DpolyError(
                        f"{path} has no column label or class, by which to pick {kind!r}. Leave --object out."
                    )
                rows = csv.DictReader(lines[start + 1 :], names, restval="", delimiter=separator)
                return [
                    ([row[name] for name in wanted], f"{path}, line {start + 1 + rows.line_num}", False)
                    for row in rows
                    if any(row[name].strip() for name in CORNERS)
                    and (not kind or row[str(label)].strip().casefold() == kind.casefold())
                ]
    raise DpolyError(f"{path} needs a header with the columns {', '.join(wanted)}.")


def _read_voc(path: Path, kind: str) -> list[Row]:
    try:
        root = ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise DpolyError(f"{path} is not well-formed XML ({error}). Mend or remove it.") from error
    image = root.findtext("filename", "")
    return [
        (
            [image, *(item.findtext(f"bndbox/{corner}", "") for corner in CORNERS)],
            str(path),
            _is_partial(item),
        )
        for item in root.findall("object")
        if item.findtext("name", "").strip().casefold() == kind.casefold()
    ]


def _is_partial(item: ElementTree.Element) -> bool:
    """Pascal VOC marks objects that are hard to make out, or whose box holds only a part of them."""
    return any(
        item.findtext(mark, "").strip().lower() in ("1", "true") for mark in ("difficult", "truncated")
    )


def _box(corners: list[str], where: str) -> tuple[float, float, float, float]:
    try:
        xmin, ymin, xmax, ymax = (float(value.replace(",", ".")) for value in corners)
    except ValueError:
        raise DpolyError(f"{where}: a box needs four numbers, and this one has {corners}.") from None
    if max(xmax, ymax) <= 1:
        raise DpolyError(f"{where}: the box {corners} is in shares of the photograph. Give it in pixels.")
    if not (0 < xmax - xmin < 1e5 and 0 < ymax - ymin < 1e5):
        raise DpolyError(f"{where}: the box {corners} needs xmin < xmax and ymin < ymax, in pixels.")
    return xmin, ymin, xmax, ymax
