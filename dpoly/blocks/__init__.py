"""Blocks of rows in memory: their storage formats, the selection of rows, and the two matrix products on them.

`block.py` defines a block, and `products.py` the products (projections on weights, and weighted sums of
rows). The other modules implement them for bytes, sparse rows, curves and GPUs.
"""
