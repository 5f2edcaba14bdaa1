"""Training stacks of product layers by stochastic descent, and mixing them with GECO's network.

`plan.py` defines the terms and holds the constants, and `loop.py` is the training loop.
"""
