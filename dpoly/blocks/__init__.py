"""Blocks of rows in memory: selecting rows from them, and the two matrix products on them."""
