"""Writes the rows that a reader returns to a zarr store, in this process or on a cluster."""
