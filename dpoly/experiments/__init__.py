"""The experiments that check the claims of the GECO paper (Livni, Shalev-Shwartz and Shamir, 2014).

Each experiment's module has `run(lab)`, which draws a figure and returns the measured numbers with a verdict on each
claim. `lab.py` runs an experiment, and `sgd.py` is the baseline that two of them use.
"""
