"""Photographs of people with their boxes, and of backgrounds with nobody in them."""

import csv
import re
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from dpoly.errors import DpolyError

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm", ".gif"}
CORNERS = ("xmin", "ymin", "xmax", "ymax")


@dataclass(frozen=True)
class Person:
    image: Path
    box: tuple[float, float, float, float]  # xmin, ymin, xmax, ymax


@dataclass(frozen=True)
class Scenes:
    people: list[Person]
    backgrounds: list[Path]

    @property
    def images(self) -> list[Path]:
        return sorted({person.image for person in self.people}) + self.backgrounds


def images_in(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES)
    return sorted(
        path for path in found if not any(p.startswith(".") for p in path.relative_to(folder).parts)
    )


def read_scenes(folder: Path) -> Scenes:
    """One split: `people/`, `backgrounds/`, and boxes in `boxes.csv` or in Pascal VOC files."""
    backgrounds = images_in(folder / "backgrounds")
    if not backgrounds:
        raise DpolyError(
            f"Found no images in {folder / 'backgrounds'}. The folders train/ and test/ each need people/, "
            "backgrounds/, and boxes.csv or Pascal VOC XML files."
        )
    if (folder / "boxes.csv").exists():
        people = _read_csv(folder / "boxes.csv")
    else:
        people = [person for path in sorted(folder.rglob("*.xml")) for person in _read_voc(path, folder)]
    if not people:
        raise DpolyError(f"Found no boxes in {folder}. Add boxes.csv, or Pascal VOC XML files with people.")
    return Scenes(sorted(people, key=lambda person: (person.image, person.box)), backgrounds)


def _read_csv(path: Path) -> list[Person]:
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
                rows = csv.DictReader(lines[start + 1 :], names, restval="", delimiter=separator)
                return [
                    _person(
                        path.parent, [row[n] for n in wanted], f"{path}, line {start + 1 + rows.line_num}"
                    )
                    for row in rows
                    if any(row[name].strip() for name in wanted)
                ]
    raise DpolyError(f"{path} needs a header with the columns {', '.join(wanted)}.")


def _read_voc(path: Path, folder: Path) -> list[Person]:
    try:
        root = ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise DpolyError(f"{path} is not well-formed XML ({error}). Mend or remove it.") from error
    image = root.findtext("filename", "")
    return [
        _person(folder, [image, *(item.findtext(f"bndbox/{corner}", "") for corner in CORNERS)], str(path))
        for item in root.findall("object")
        if item.findtext("name", "").strip().lower() == "person" and not _is_partial(item)
    ]


def _is_partial(item: ElementTree.Element) -> bool:
    """Pascal VOC marks objects that are hard to make out, or whose box holds only a part of them."""
    return any(
        item.findtext(mark, "").strip().lower() in ("1", "true") for mark in ("difficult", "truncated")
    )


def _person(folder: Path, fields: list[str], where: str) -> Person:
    name = fields[0].strip().replace("\\", "/")
    image = next((path for path in (folder / name, folder / "people" / name) if path.is_file()), None)
    if image is None:
        raise DpolyError(f"{where}: there is no image {name!r} in {folder}. Correct the name.")
    try:
        xmin, ymin, xmax, ymax = (float(value.replace(",", ".")) for value in fields[1:])
    except ValueError:
        raise DpolyError(f"{where}: a box needs four numbers, and this one has {fields[1:]}.") from None
    if not (0 < xmax - xmin < 1e5 and 0 < ymax - ymin < 1e5):
        raise DpolyError(f"{where}: the box {fields[1:]} needs xmin < xmax and ymin < ymax, in pixels.")
    return Person(image, (xmin, ymin, xmax, ymax))
