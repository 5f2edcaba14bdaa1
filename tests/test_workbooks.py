"""Workbooks as people keep them."""

from datetime import date, datetime, time, timedelta

import numpy as np
import openpyxl
import pytest
import xlwt
from helpers import imported, invoke, refused

HEADER = ["town", "amount", "day", "y"]
ROWS = [[["Bern", "Oslo"][i % 2], 1.125 + i, date(2024, 1 + i % 3, 8 + i), i + 0.5] for i in range(12)]
NOTES = [["Written by the sales office"], [], ["Amounts are net."]]


def workbook(path, hidden=(), merged=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    book.save(path)
    return path


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    file = tmp_path_factory.mktemp("clean") / "t.csv"
    file.write_text("\n".join(",".join(map(str, row)) for row in [HEADER, *ROWS]))
    return imported(file.parent, file, "--target", "y")


def some_as_text(write):
    return [HEADER, *(write(*row) if i % 3 else row for i, row in enumerate(ROWS))]


SAVED = {
    "a title and empty rows": {"a": [[], ["Sales in 2024"], [], HEADER, [], *ROWS[:5], [" "], *ROWS[5:]]},
    "a margin": {"a": [["Sales"], *([None, None, *row] for row in [HEADER, *ROWS])]},
    "a merged title": {"a": [["Sales"], [], HEADER, *ROWS], "merged": ["A1:D2"]},
    "totals": {"a": [HEADER, *ROWS, [], ["Total", 79.5, None, 72]]},
    "other sheets": {
        "notes": NOTES,
        "empty": [],
        "towns": [["town", "size"], ["Bern", 1]],
        "a": [HEADER, *ROWS],
    },
    "a hidden sheet": {"old": [HEADER, *ROWS[:3]], "a": [HEADER, *ROWS], "hidden": ["old"]},
    "text": {"a": some_as_text(lambda town, x, day, y: [f" {town} ", str(x), day.isoformat(), str(y)])},
    "German text": {
        "a": some_as_text(
            lambda town, x, day, y: [
                town,
                str(x).replace(".", ","),
                f"{day:%d.%m.%Y}",
                str(y).replace(".", ","),
            ]
        )
    },
}


@pytest.mark.parametrize("case", SAVED)
def test_a_workbook_as_it_is_saved_gives_the_clean_table(tmp_path, clean, case):
    assert imported(tmp_path, workbook(tmp_path / "t.xlsx", **SAVED[case]), "--target", "y").equals(clean)


@pytest.mark.parametrize("name", ["t.xls", "t.csv", "t"])
def test_the_old_format_under_any_name(tmp_path, clean, name):
    sheet = (book := xlwt.Workbook()).add_sheet("a")
    for i, row in enumerate([["Sales"], [], HEADER, *ROWS]):
        for j, cell in enumerate(row):
            sheet.write(i, j, cell, xlwt.easyxf(num_format_str="D-MMM-YY" if j == 2 else "General"))
    book.save(tmp_path / name)
    assert imported(tmp_path, tmp_path / name, "--target", "y").equals(clean)


def test_several_sheets_with_the_table_need_a_choice(tmp_path, clean):
    file = workbook(tmp_path / "t.xlsx", Notes=NOTES, May=[HEADER, *ROWS[:5]], June=[HEADER, *ROWS[5:]])
    message = refused("import", file, tmp_path / "s", "--target", "y")
    assert "'May', 'June'" in message and "--sheet" in message
    assert imported(tmp_path, file, "--target", "y", "--sheet", "may", "--sheet", "June").equals(clean)
    assert "no sheet 'July'" in refused("import", file, tmp_path / "s", "--target", "y", "--sheet", "July")


def test_totals_are_told_and_a_bad_cell_is_found_by_its_row(tmp_path):
    file = workbook(tmp_path / "t.xlsx", **SAVED["totals"])
    assert "holds totals" in invoke("import", file, tmp_path / "s", "--target", "y").stderr
    workbook(file, a=[["Sales"], [], HEADER, *ROWS, ["Bern", "#DIV/0!", None, 1]])
    assert "sheet 'a', row 16, column 'amount': '#DIV/0!'" in refused(
        "import", file, tmp_path / "t", "--target", "y"
    )


def test_cells_keep_their_types(tmp_path):
    rows = [
        ["town", "n", "at", "took", "when", "y"],
        ["Bern", "#N/A", time(6, 30), timedelta(hours=30), datetime(2024, 1, 1, 12), 1],
        [None, 2, time(7), timedelta(hours=31), date(2024, 1, 2), 0],
        ["Oslo", 3, time(8), timedelta(hours=32), None, 1],
    ]
    found = imported(tmp_path, workbook(tmp_path / "t.xlsx", a=rows, merged=["A2:A3"]), "--target", "y")
    expected = [[1, np.nan, 108_000, 12], [1, 2, 111_600, 0], [0, 3, 115_200, np.nan]]
    np.testing.assert_array_equal(found[["town=Bern", "n", "took", "when.hour"]], expected)
    assert found.filter(like="at").iloc[:, 0].tolist() == [6.5, 7, 8] and found["y"].dtype.kind == "i"


def test_the_options_for_the_top_of_a_table(tmp_path):
    file = workbook(tmp_path / "t.xlsx", a=[[], [1.5, 2, 0], [2.5, 3, 1], [3.5, 4, 0]])
    assert "--no-header" in refused("import", file, tmp_path / "s", "--target", -1)
    found = imported(tmp_path, file, "--target", -1, "--no-header", "--skip-lines", 2)
    assert found.to_numpy().tolist() == [[2.5, 3, 1], [3.5, 4, 0]]
