"""Exports models as ONNX graphs, rating tables, SQL queries, and networks of affine maps and squares."""
