"""The kinds of column: number, category, date, vector and so on.

Data flows in this order: Arrow arrays -> Profile -> infer -> Column -> values -> features.

A `Column` parses Arrow arrays into *values*, the numbers that a store keeps: a number is itself, a date is a
day and a second, a category is an integer code, and a missing value (a *gap*) is NaN. The column then turns
values into the *features* that a model takes, both in NumPy and in an ONNX graph.

To add a kind, write a module with a subclass of `base.Column`, and add an entry to `infer.KINDS`.
"""
