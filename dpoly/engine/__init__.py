"""Map a kernel over row blocks and combine the results, in process or on dask."""
