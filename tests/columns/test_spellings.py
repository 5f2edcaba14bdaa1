"""Numbers, dates and times in the formats that spreadsheets and other tools write are parsed to the right values."""

import numpy as np
import pandas as pd
import pytest
from helpers import dpoly, imported, refused

DAYS = pd.to_datetime(["2023-01-05", "2023-11-28", "2024-02-29"])
MONTHS = pd.to_datetime(["2023-01-01", "2023-10-01", "2024-04-01"])


def column(tmp_path, cells, name="c", options=()):
    """Imports `cells` as the column c of a CSV file, and returns the stored feature called `name`."""
    pd.DataFrame({"c": cells, "y": 1}).to_csv(tmp_path / "t.csv", index=False)
    return imported(tmp_path, tmp_path / "t.csv", "--target", "y", *options)[name]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["$1,200.50", "($3.00)", "$0.25"], [1200.5, -3, 0.25]),
        (["1.200,50 €", "-3,00 €", ""], [1200.5, -3, np.nan]),
        (["12.5%", "100%", "0 %"], [0.125, 1, 0]),
        (["1 200,5", "−7", "N/A"], [1200.5, -7, np.nan]),
        (["0 days 08:45:00", "-1 days +23:00:00", "2 days"], [31_500, -3600, 172_800]),
        (["TRUE", "false", ""], [1, 0, np.nan]),
    ],
    ids=str,
)
def test_numbers(tmp_path, cells, expected):
    np.testing.assert_array_equal(column(tmp_path, cells), expected)


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%m/%d/%y", "%d.%m.%y", "%d%b%Y", "%d-%b-%y", "%A, %B %d, %Y"],
)
def test_dates(tmp_path, form):
    assert column(tmp_path, DAYS.strftime(form), "c.trend").tolist() == [
        day.timestamp() / 86_400 for day in DAYS
    ]


@pytest.mark.parametrize(
    "cells",
    [MONTHS.strftime("%Y-%m"), MONTHS.strftime("%b %Y"), MONTHS.to_period("Q")],
    ids=lambda c: str(c[0]),
)
def test_a_period_counts_as_its_first_day(tmp_path, cells):
    assert column(tmp_path, cells, "c.trend").tolist() == [day.timestamp() / 86_400 for day in MONTHS]


@pytest.mark.parametrize(
    "cells", [["00:15", "12:00:00", "17:45"], ["12:15 AM", "12:00 PM", "5:45pm"]], ids=str
)
def test_times_of_day(tmp_path, cells):
    assert column(tmp_path, cells).tolist() == [0.25, 12, 17.75]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["01/02/2024", "03/04/2024"], "--date-order"),
        (["28/11/55", "13/01/24"], "century"),
        (["$5", "€6"], "one currency"),
    ],
)
def test_an_ambiguous_column_is_refused_with_its_cause(tmp_path, cells, cause):
    pd.DataFrame({"c": cells, "y": 1}).to_csv(tmp_path / "t.csv", index=False)
    assert cause in refused("import", tmp_path / "t.csv", tmp_path / "s", "--target", "y")


def test_a_given_order_holds_for_dates_with_points(tmp_path):
    assert column(tmp_path, ["03.09.2023", "12.28.2023"], "c.month", ["--date-order", "month"]).tolist() == [
        3,
        12,
    ]


@pytest.mark.parametrize("values", [["2010-11", "2011-12", "2012-13"], ["16:10", "21:10", "4:3"]], ids=str)
def test_a_few_values_of_which_only_some_are_dates_or_times_are_categories(tmp_path, values):
    assert column(tmp_path, values * 4, f"c={values[2]}").sum() == 4


def test_a_point_between_commas_is_decimal_for_a_model_of_decimal_commas(tmp_path):
    (tmp_path / "t.csv").write_text("x;y\n" + "".join(f"{i},5;{i},5\n" for i in range(30)))
    (tmp_path / "new.csv").write_text("x,note\n1.234,a\n")
    dpoly("train", tmp_path / "t.csv", "--target", "y", "-o", tmp_path / "m", "--neurons", 0)
    dpoly("predict", tmp_path / "m", tmp_path / "new.csv", "-o", tmp_path / "p.csv")
    assert pd.read_csv(tmp_path / "p.csv")["prediction"][0] == pytest.approx(1.234, abs=0.1)


@pytest.mark.parametrize(("last", "rows"), [("Total,12", 2), ("Total,2", 3)])
def test_a_last_row_holds_totals_only_if_it_has_a_sum(tmp_path, last, rows):
    (tmp_path / "t.csv").write_text(f"firm,sales\nShell,5\nBP,7\n{last}\n")
    assert dpoly("import", tmp_path / "t.csv", tmp_path / "s", "--no-target")["rows"] == rows
