"""Ways to watch a run: terminal progress, the live dashboard, and the HTML report.

All of them read the same `Run` object (see `run.py`), so that they cannot disagree.
"""
