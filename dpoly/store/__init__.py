"""Zarr stores: opening them, writing them as drafts, replacing them, and noticing that they have changed."""
