"""Runs a function over the row blocks of a data set and combines the results, in process or on dask.

`protocol.py` defines the interfaces and the terms (kernel, pass, round, driver). `local.py` and `cluster.py`
implement the interfaces, and `connect.py` chooses between the two.
"""
