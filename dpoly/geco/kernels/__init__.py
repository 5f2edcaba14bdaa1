"""Kernels: pure functions of one block of rows, which run where the block is. The engine adds up their results."""
