"""Exports a model of curves and pairs as one SQL SELECT. SQLGlot quotes all names and values, and writes the dialect.

The query has no join, so it keeps the order of the rows. It consists of nested subqueries, which compute in
turn the inputs as numbers (`x0`, `x1`, ...), their levels, that is their knots or categories (`l0`, ...), the
network's projections (`p0`, ...), the raw prediction (`raw`), and the output columns.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dpoly.columns.date import Date
from dpoly.columns.number import in_either_precision
from dpoly.columns.time_of_day import TimeOfDay
from dpoly.errors import DpolyError, require
from dpoly.export.rating import check_curves_and_pairs, level_parts, model_inputs
from dpoly.linalg.krylov import Floats
from dpoly.models.curves import Input
from dpoly.models.model import Model

DIALECTS = {"duckdb": "duckdb", "postgres": "postgres", "postgresql": "postgres", "sqlite": "sqlite"}
# The largest number of non-zero weights that a query may hold.
MOST_NUMBERS = 300_000
# The most columns that one subquery may have. The limits of PostgreSQL and SQLite are somewhat higher.
MOST_STEP_COLUMNS = 1500
# SQL templates for the features of a column `c`. The first five are those of a date (days since 1970, month,
# day, weekday and hour), and the last is the hours since midnight of a time of day.
_TIMESTAMP = "CAST(c AS TIMESTAMP)"
_STANDARD = [
    f"EXTRACT(EPOCH FROM {_TIMESTAMP}) / 86400e0",
    f"EXTRACT(MONTH FROM {_TIMESTAMP})",
    f"EXTRACT(DAY FROM {_TIMESTAMP})",
    f"EXTRACT(ISODOW FROM {_TIMESTAMP}) - 1",
    f"EXTRACT(EPOCH FROM CAST({_TIMESTAMP} AS TIME)) / 3600e0",
    "EXTRACT(EPOCH FROM CAST(c AS TIME)) / 3600e0",
]
_SQLITE_HOURS = "STRFTIME('%H', c) + STRFTIME('%M', c) / 60e0 + STRFTIME('%f', c) / 3600e0"
_SQLITE = [
    "(STRFTIME('%s', c) + (STRFTIME('%f', c) - STRFTIME('%S', c))) / 86400e0",
    "STRFTIME('%m', c)",
    "STRFTIME('%d', c)",
    "(STRFTIME('%w', c) + 6) % 7",
    _SQLITE_HOURS,
    # SQLite parses 08:30 as a time but not 8:30, so an hour of one digit gets a leading zero.
    _SQLITE_HOURS.replace(", c)", ", IIF(c LIKE '_:%', '0' || c, c))"),
]


def to_sql(model: Model, dialect: str, table: str | Sequence[str], keep: Sequence[str] = ()) -> str:
    """Return a SELECT whose result has the columns `keep` of `table`, followed by the model's prediction.

    `table` is a name, which may be qualified with dots, or a sequence of the parts of a qualified name.
    """
    check_curves_and_pairs(model, "SQL")
    if str(dialect).lower() not in DIALECTS:
        raise DpolyError(f"The dialect must be duckdb, postgresql or sqlite, not {dialect!r}.")
    return _Query(model, DIALECTS[dialect.lower()]).text(
        table.split(".") if isinstance(table, str) else list(table), keep
    )


class _Query:
    """Builds the query for one model and dialect. Most methods return SQLGlot expressions."""

    def __init__(self, model: Model, dialect: str) -> None:
        self.model, self.dialect, self.sqlglot = model, dialect, require("sqlglot", "sql")
        self.exp, self.inputs = self.sqlglot.exp, list(model_inputs(model))
        self.parts = level_parts(model) if model.curves else []
        if 2 * len(self.inputs) + len(model.function.layer) > MOST_STEP_COLUMNS:
            raise DpolyError(
                f"The model has {len(self.inputs):,} inputs, which is too many for SQL. Export to ONNX instead."
            )
        if (size := np.count_nonzero(model.function.layer)) > MOST_NUMBERS:
            raise DpolyError(
                f"The model has {size:,} weights, and a query takes up to {MOST_NUMBERS:,}. Train with fewer pairs or "
                "with bands, or export to ONNX."
            )

    def text(self, table: list[str], keep: Sequence[str]) -> str:
        """Return the whole query as SQL text."""
        exp, model = self.exp, self.model
        if not 1 <= len(table) <= 3 or not all(table):
            raise DpolyError(
                f"The table must be a name such as policies or main.policies, not {'.'.join(table)!r}."
            )
        if any(
            "\0" in name for name in (*table, *keep, *(column.name for column in model.schema.all_columns))
        ):
            raise DpolyError("SQL cannot hold a name with a null character. Rename it.")
        names = [column.name for column in model.schema.all_columns if column.kind != "identifier"]
        for key, count in Counter(name.encode().lower() for name in names).items():
            if count > 1 and self.dialect != "postgres":
                raise DpolyError(
                    f"Several columns are named {key.decode()!r} but for their letter case, which {self.dialect} "
                    "ignores. Rename one, and train again."
                )
        kept = {f"k{i}": self.name(name) for i, name in enumerate(keep)}
        if (place := model.schema.offset_place) is not None:
            kept["o"] = self.plain_number(model.schema.all_columns[place], may_be_boolean=False)
        values = {f"x{j}": self.value(j) for j in range(len(self.inputs))}
        source = exp.table_(*reversed(table), quoted=True, alias="t")
        query = self.step(kept | values, source, is_first=True)
        passed = list(kept)
        if model.curves is not None:
            located: dict[str, Any] = {}
            for j, each in enumerate(model.curves.inputs):
                located |= self.located(j, each)
            query = self.step(self.same(passed) | located, query)
        projections = {f"p{k}": self.projection(k) for k in range(len(model.function.layer))}
        query = self.step(self.same(passed) | projections, query)
        query = self.step(self.same(passed) | {"raw": self.raw()}, query)
        answers = self.answers()
        for name in (name for name in answers if name.lower() in map(str.lower, keep)):
            raise DpolyError(f"The result has a column {name!r} of its own. Keep another.")
        final = {name: exp.column(f"k{i}") for i, name in enumerate(keep)} | answers
        select = exp.Select(
            expressions=[each.as_(name, quoted=True, copy=False) for name, each in final.items()]
        )
        return select.from_(self.fenced(query), copy=False).sql(self.dialect, copy=False)

    def step(self, columns: dict[str, Any], source: Any, is_first: bool = False) -> Any:
        """Return a SELECT of these named expressions from `source`, which is a table if `is_first`, or else a query."""
        select = self.exp.Select(expressions=[each.as_(name, copy=False) for name, each in columns.items()])
        return select.from_(source if is_first else self.fenced(source), copy=False)

    def fenced(self, query: Any) -> Any:
        """Wrap a query as a subquery that the database will not inline.

        `OFFSET 0` prevents the inlining in PostgreSQL and SQLite, which would compute a column again for each
        use.
        """
        return (query if self.dialect == "duckdb" else query.offset(0, copy=False)).subquery("t", copy=False)

    def same(self, names: list[str]) -> dict[str, Any]:
        """Return expressions that pass these columns of the inner query on unchanged."""
        return {name: self.exp.column(name) for name in names}

    def name(self, name: str) -> Any:
        """Return a reference to a column of the user's table.

        It is qualified with the table's alias, because SQLite would otherwise read an unknown quoted name as
        a string.
        """
        return self.exp.column(name, "t", quoted=True)

    def number(self, value: float) -> Any:
        """Return a literal in scientific notation, so that no database reads it as a DECIMAL with fewer digits."""
        return self.exp.Literal(this=np.format_float_scientific(value, trim="0"), is_string=False)

    def double(self, value: Any) -> Any:
        return self.exp.Cast(this=value, to=self.exp.DataType.build("DOUBLE"))

    def as_text(self, value: Any) -> Any:
        return self.exp.Trim(this=self.exp.Cast(this=value, to=self.exp.DataType.build("TEXT")))

    def tidied(self, value: Any) -> Any:
        """Return an expression that trims a category's text, and collapses each run of up to eight blanks to
        a space.
        """
        exp, text = self.exp, self.exp.Cast(this=value, to=self.exp.DataType.build("TEXT"))
        blanks = [exp.Chr(expressions=[exp.Literal.number(ord(each))]) for each in "\t\n\r\xa0"]
        for old in (*blanks, *(exp.Literal.string("  ") for _ in range(3))):
            text = exp.Anonymous(this="REPLACE", expressions=[text, old, exp.Literal.string(" ")])
        return exp.Trim(this=text)

    def case(self, subject: Any, branches: Any, default: Any) -> Any:
        """Return a CASE expression from (when, then) pairs, or just `default` if there are none."""
        ifs = [self.exp.If(this=when, true=then) for when, then in branches]
        return self.exp.Case(this=subject, ifs=ifs, default=default) if ifs else default

    def total(self, terms: list[Any]) -> Any:
        """Return the sum of the terms as a balanced tree, because databases limit the depth of an expression."""
        if len(terms) < 2:
            return terms[0]
        left, right = self.total(terms[: len(terms) // 2]), self.total(terms[len(terms) // 2 :])
        return self.exp.Add(this=left, expression=self.exp.Paren(this=right) if len(terms) > 3 else right)

    def times(self, *factors: Any) -> Any:
        first, *others = factors
        return self.exp.Mul(this=first, expression=self.times(*others)) if others else first

    def value(self, j: int) -> Any:
        """Return the expression for input j: its number, with NULL where that is missing, or its category's level."""
        (column, part, _), exp, encoding = self.inputs[j], self.exp, self.model.encoding
        given, place = self.name(column.name), sum(not each[0].is_coded for each in self.inputs[:j])
        if column.is_coded:
            return self.category(column, given)
        if isinstance(column, Date | TimeOfDay):
            template = (_SQLITE if self.dialect == "sqlite" else _STANDARD)[
                part if isinstance(column, Date) else -1
            ]
            tree = self.sqlglot.parse_one(template, self.dialect)
            value = self.double(
                tree.transform(lambda node: given.copy() if isinstance(node, exp.Column) else node)
            )
        else:
            ranges = self.model.ranges
            value = self.plain_number(column, ranges is not None and set(ranges[:, place]) <= {0, 1})
        if encoding.fills is not None:
            value = exp.Coalesce(this=value, expressions=[self.number(encoding.fills[place])])
        return value if encoding.limits is None else self.clipped(value, *encoding.limits[:, place])

    def plain_number(self, column: Any, may_be_boolean: bool) -> Any:
        """Return a numeric column as a DOUBLE, with NULL for every value that the model treats as missing."""
        exp, given = self.exp, self.name(column.name)
        if column.empty:
            return self.double(exp.Null())
        # The words "false" and "true" are mapped to 0 and 1 explicitly, because PostgreSQL cannot cast a
        # boolean to a DOUBLE, and SQLite casts any word to 0.
        if may_be_boolean and self.dialect != "duckdb":
            words = [
                (exp.Literal.string(word), exp.Literal.string(str(i)))
                for i, word in enumerate(("false", "true"))
            ]
            other = given.copy() if self.dialect == "sqlite" else self.as_text(given.copy())
            given = self.case(exp.Lower(this=self.as_text(given)), words, other)
        if self.dialect == "sqlite":
            # SQLite stores a CSV file's empty cells and markers such as "NA" as text, so those are turned
            # into NULL. In the other databases, NaN is turned into NULL.
            is_gap = self.name(column.name).isin(
                *map(exp.Literal.string, dict.fromkeys(["", *column.markers]))
            )
            value = self.double(self.case(None, [(is_gap, exp.Null())], given))
        else:
            value = exp.Nullif(this=self.double(given), expression=self.double(exp.Literal.string("NaN")))
        for number in in_either_precision(column.gap_numbers):
            value = exp.Nullif(this=value, expression=self.number(number))
        return value

    def clipped(self, value: Any, low: float, high: float) -> Any:
        exp = self.exp
        ends = (exp.LT, low), (exp.GT, high)
        return self.case(
            None,
            [(test(this=value.copy(), expression=self.number(end)), self.number(end)) for test, end in ends],
            value,
        )

    def category(self, column: Any, given: Any) -> Any:
        """Return an expression for the level (the index) of a categorical column's value.

        As in the ONNX export, the exact text is looked up first, and then the text in lower case.
        """
        exp, texts = self.exp, pa.array(column.spellings(), pa.large_string())
        numerals = [f"{text}.0" for text in texts.to_pylist() if text.lstrip("-").isdecimal()]
        texts = pa.array(
            [text for text in (*texts.to_pylist(), *numerals) if "\0" not in text], pa.large_string()
        )
        levels = column.levels(column.codes(texts)[:, None]).tolist()
        exact, found = dict(zip(texts.to_pylist(), levels, strict=True)), exp.Literal.number(column.size)

        def looked_up(subject: Any, table: dict[str, int], default: Any) -> Any:
            return self.case(
                subject,
                [(exp.Literal.string(key), exp.Literal.number(n)) for key, n in table.items()],
                default,
            )

        if not column.keep_case:
            lowered = zip(pc.ascii_lower(texts).to_pylist(), levels, strict=True)
            found = looked_up(
                exp.Lower(this=self.tidied(given.copy())),
                {key: n for key, n in lowered if n < column.size},
                found,
            )
        return looked_up(
            exp.Coalesce(this=self.tidied(given), expressions=[exp.Literal.string("")]), exact, found
        )

    def located(self, j: int, each: Input) -> dict[str, Any]:
        """Return the columns that locate input j among its levels.

        `l{j}` is the index of its category, band or lower knot. For a piecewise-linear curve, `x{j}` becomes
        the number's distance from the first knot, after the number is clipped to the range of the knots.
        """
        exp, x = self.exp, self.exp.column(f"x{j}")
        if (knots := each.knots) is None:
            return {f"l{j}": x}

        steps = zip(*each.steps(), strict=True) if each.banded else ()
        rounded = {int(band): start for start, band in steps if start < knots[band]}

        def search(low: int, high: int) -> Any:
            """Return nested CASE expressions that find the level among `low` to `high` by binary search."""
            if low == high:
                return exp.Literal.number(low)
            middle = (low + high + 1) // 2
            below = exp.LT(this=x.copy(), expression=self.number(knots[middle]))
            if middle in rounded:
                below = below.and_(
                    exp.NEQ(this=x.copy(), expression=self.number(rounded[middle])), copy=False
                )
            return self.case(None, [(below, search(low, middle - 1))], search(middle, high))

        is_gap = exp.Is(this=x.copy(), expression=exp.Null())
        level = {
            f"l{j}": self.case(None, [(is_gap, exp.Literal.number(len(knots)))], search(0, len(knots) - 1))
        }
        if each.banded:
            return level
        within = exp.Coalesce(this=self.clipped(x, knots[0], knots[-1]), expressions=[self.number(knots[0])])
        return level | {f"x{j}": exp.Sub(this=within, expression=exp.Paren(this=self.number(knots[0])))}

    def by_level(self, name: str, values: Floats) -> Any:
        """Return an expression for `values[level]`, where the column `name` holds the level."""
        branches = [(self.exp.Literal.number(i), self.number(value)) for i, value in enumerate(values[:-1])]
        return self.double(self.case(self.exp.column(name), branches, self.number(values[-1])))

    def projection(self, k: int) -> Any:
        """Return the expression for the product of the centred features with row k of the network's layer."""
        exp, function, terms = self.exp, self.model.function, []
        if (curves := self.model.curves) is None:
            ends = np.cumsum([column.width if column.is_coded else 1 for column, *_ in self.inputs])
            weights, means = (np.split(each, ends) for each in (function.layer[k], function.center))
            for j, ((column, *_), own, mean) in enumerate(zip(self.inputs, weights, means, strict=False)):
                if column.is_coded:
                    terms.append(self.by_level(f"x{j}", np.append(own, 0) - own @ mean))
                else:
                    centred = exp.Sub(
                        this=exp.column(f"x{j}"), expression=exp.Paren(this=self.number(mean[0]))
                    )
                    terms.append(self.times(self.number(own[0]), exp.Paren(this=centred)))
            return self.total(terms)
        for j, (each, parts) in enumerate(zip(curves.inputs, self.parts, strict=True)):
            if not (own := parts[:, k]).any():
                continue
            if each.knots is not None and not each.banded and len(each.knots) > 1:
                # Between two knots the curve is `own + slopes * x`, where x is the distance from the first
                # knot.
                slopes = np.append(np.diff(own[:-1]) / np.diff(each.knots), [0, 0])
                own = own - slopes * np.append(each.knots - each.knots[0], 0)
                terms.append(self.times(self.by_level(f"l{j}", slopes), exp.column(f"x{j}")))
            terms.append(self.by_level(f"l{j}", own))
        return self.total(terms or [self.double(self.number(0))])

    def raw(self) -> Any:
        """Return the raw prediction: the intercept, the linear term, any offset, and the weighted squares."""
        exp, network = self.exp, self.model.function.network
        terms = [
            self.number(network.intercept[0]),
            exp.column("p0"),
            *[exp.column("o")] * (self.model.schema.offset_place is not None),
        ]
        terms += [
            self.times(self.number(a), exp.column(f"p{k}"), exp.column(f"p{k}"))
            for k, a in enumerate(network.outputs[:, 0], 1)
        ]
        return self.total(terms)

    def answers(self) -> dict[str, Any]:
        """Return the query's output columns, which are named as those of `dpoly predict` are.

        Exponents are clipped to ±700, because PostgreSQL raises an error if an exponential overflows or
        underflows.
        """
        exp, model, raw = self.exp, self.model, self.exp.column("raw")
        if model.task == "regress":
            if model.has_log_link("SQL"):
                return {"prediction": exp.Exp(this=self.clipped(raw, -700, 700))}
            floor = None if model.floor is None else self.number(model.floor[0])
            return {
                "prediction": raw
                if floor is None
                else self.case(None, [(exp.LT(this=raw.copy(), expression=floor), floor.copy())], raw)
            }
        classes = [0, 1] if model.classes is None else model.classes.tolist()
        # Both classes get a condition, so that a row whose offset is NULL gets NULL and not a class.
        sides = zip((exp.LTE, exp.GT), classes, strict=True)
        branches = [
            (test(this=raw.copy(), expression=self.number(0)), exp.convert(label)) for test, label in sides
        ]
        found = {"prediction": self.case(None, branches, None)}
        if model.has_probabilities:
            odds = exp.Exp(this=self.times(self.number(-1), self.clipped(raw.copy(), -700, 700)))
            divisor = exp.Paren(this=exp.Add(this=self.number(1), expression=odds))
            found["probability"] = exp.Div(
                this=self.number(1), expression=divisor, typed=True, safe=self.dialect == "sqlite"
            )
        return found
