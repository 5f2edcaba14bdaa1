"""Excel workbooks as people lay them out, with titles, totals, notes, merged cells and several sheets."""

import csv
from datetime import date, datetime, time, timedelta

import numpy as np
import openpyxl
import pytest
import xlsxwriter
import xlwt
from helpers import dpoly, imported, invoke, refused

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
    """The stored contents of the plain table. Every layout of the same table must give these contents."""
    file = tmp_path_factory.mktemp("clean") / "t.csv"
    file.write_text("\n".join(",".join(map(str, row)) for row in [HEADER, *ROWS]))
    return imported(file.parent, file, "--target", "y")


def some_as_text(write):
    """The table with two rows of every three rewritten by `write`, which turns their cells into text."""
    return [HEADER, *(write(*row) if i % 3 else row for i, row in enumerate(ROWS))]


SAVED = {
    "a title and empty rows": {"a": [[], ["Sales in 2024"], [], HEADER, [], *ROWS[:5], [" "], *ROWS[5:]]},
    "a margin": {"a": [["Sales"], *([None, None, *row] for row in [HEADER, *ROWS])]},
    "a merged title": {"a": [["Sales"], [], HEADER, *ROWS], "merged": ["A1:D2"]},
    "totals": {"a": [HEADER, *ROWS, [], ["Total", 79.5, None, 72]]},
    "subtotals": {
        "a": [HEADER, *ROWS[:5], ["Bern Total", 15.625, None, 12.5], *ROWS[5:], ["Subtotal", 63.875]]
    },
    "totals on top": {"a": [HEADER, ["Total", 79.5, None, 72], *ROWS]},
    "totals without a label": {"a": [HEADER, *ROWS, [None, 79.5, None, 72]]},
    "totals and notes": {
        "a": [
            HEADER,
            *ROWS,
            ["Total", "=SUM(B2:B13)"],
            ["Average", 6.625, None, 6],
            ["Source: our books"],
            ["* net"],
        ]
    },
    "notes": {"a": [HEADER, *ROWS, [], ["Source: our books"]]},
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


@pytest.mark.parametrize("case", [case for case in SAVED if "totals" in case or case == "notes"])
def test_totals_and_notes_are_also_left_out_of_a_text_table(tmp_path, clean, case):
    rows = [[cell if cell != "=SUM(B2:B13)" else 79.5 for cell in row] for row in SAVED[case]["a"]]
    with (file := tmp_path / "t.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows(row + [None] * (4 - len(row)) for row in rows)
    assert imported(tmp_path, file, "--target", "y").equals(clean)


def test_categories_that_are_named_like_totals_stay(tmp_path):
    rows = [
        ["Total", 1, 2],
        ["Average", None, 3],
        ["Male", 3, 4],
        ["Total", None, 5],
        ["Male", 4, 1],
        ["Total", 2, 2],
    ]
    rows += [["Colgate Total", 1, 1], ["Other", None, None]]
    file = workbook(tmp_path / "t.xlsx", a=[["kind", "x", "z"], *rows])
    assert dpoly("import", file, tmp_path / "s", "--no-target")["rows"] == len(rows)


def test_formulas_that_were_never_computed_are_refused(tmp_path):
    file = workbook(tmp_path / "t.xlsx", a=[HEADER, *ROWS, ["Bern", "=B2*2", None, 1]])
    assert "without a saved result in B14" in refused("import", file, tmp_path / "s", "--target", "y")
    for result in (0, 2.25):
        with xlsxwriter.Workbook(file) as book:
            (sheet := book.add_worksheet()).write_column(0, 0, ["x", 1.125, 5])
            sheet.write_column(0, 1, ["y", 3])
            sheet.write_formula(2, 1, "=A2*2", None, result)
        if result:
            assert imported(tmp_path, file, "--target", "y")["y"].tolist() == [3, 2.25]
        else:
            assert "in B3" in refused("import", file, tmp_path / "s", "--target", "y")


def test_validation_has_its_own_sheet_and_a_table_that_is_passed_over_is_named(tmp_path):
    new = [HEADER[:3], *(row[:3] for row in ROWS)]
    file = workbook(tmp_path / "t.xlsx", Train=[HEADER, *ROWS], Test=[HEADER, *ROWS[:5]])
    train = (
        "train",
        file,
        "-o",
        tmp_path / "m",
        "--target",
        "y",
        "--neurons",
        0,
        "--workers",
        0,
        "--validation",
        file,
    )
    assert "--validation-sheet NAME" in refused(*train, "--sheet", "Train")
    found = dpoly(*train, "--sheet", "Train", "--validation-sheet", "Test")
    assert (found["rows"], found["validation"]["rows"]) == (12, 5)
    workbook(file, New=new, Old=[HEADER, *ROWS])
    assert "'Old'" in invoke("import", file, tmp_path / "s", "--target", "y").stderr
