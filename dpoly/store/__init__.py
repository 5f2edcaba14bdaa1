"""Opens, writes and replaces stores (the zarr groups that hold data sets), and detects changes to them."""
