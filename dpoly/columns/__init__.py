"""The kinds of column. A new kind is one module with a subclass of `base.Column`, and one entry in `infer.KINDS`.

    Arrow arrays -> Profile -> infer -> Column -> values -> features

A column reads Arrow arrays into *values*, which is what a store keeps: numbers with their gaps, dates as times and
categories as codes. It then turns values into the *features* of a model, in NumPy and in an ONNX graph.
"""
