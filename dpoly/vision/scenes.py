"""Reading scenes, which are photographs of people with their labelled boxes, and backgrounds without people."""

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
# In a table of boxes, the first of these columns that exists gives each box's kind of object.
LABEL_COLUMNS = ("label", "class", "category", "name")
# A function that returns the image which a name in a file of boxes refers to, or None to skip that box. Its second
# argument is the name's file and line, for error messages.
Find = Callable[[str, str], Any]
# One box as it was read: the texts [image, xmin, ymin, xmax, ymax], its file and line, and whether it is ignored.
Row = tuple[list[str], str, bool]


@dataclass(frozen=True)
class Person:
    """One labelled object in a photograph, which need not be a person."""

    image: Path
    # The box is (xmin, ymin, xmax, ymax) in pixels.
    box: tuple[float, float, float, float]
    # An ignored object is not used as a training example, and detecting it does not count as a false alarm.
    ignored: bool = False


@dataclass(frozen=True)
class Scenes:
    """The labelled objects and the background photographs of the training split or the test split."""

    people: list[Person]
    backgrounds: list[Path]
    ignored: list[Person] = field(default_factory=list)

    @property
    def images(self) -> list[Path]:
        return sorted({person.image for person in self.people}) + self.backgrounds


def images_in(folder: Path) -> list[Path]:
    """The sorted image files at any depth of the folder, except hidden files and those in hidden folders."""
    found = (path for path in folder.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    return sorted(
        path for path in found if not any(p.startswith(".") for p in path.relative_to(folder).parts)
    )


def read_scenes(folder: Path, kind: str | None = None) -> Scenes:
    """Reads one split from a folder with `people/`, `backgrounds/`, and `boxes.csv` or Pascal VOC files.

    If `kind` is given, only the boxes with that object name are kept.
    """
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
    """Reads the boxes from a CSV table, a Pascal VOC file, or a folder with `boxes.csv` or Pascal VOC files."""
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
    """Groups the boxes by their image. Looking up an image that has no box gives an empty list."""
    boxes = defaultdict(list)
    for person in people:
        boxes[person.image].append(person.box)
    return boxes


def _read_csv(path: Path, kind: str | None) -> list[Row]:
    """Reads a table of boxes. Its header is the first line that, split at some separator, has all needed columns."""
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
    """Whether a Pascal VOC object is marked as hard to recognise, or as only partly inside its box."""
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
