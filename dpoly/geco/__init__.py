"""GECO: grow a polynomial network greedily, by map-reduce passes over the rows of the data.

The algorithm is from Livni, Shalev-Shwartz and Shamir, "On the Computational Efficiency of Training Neural
Networks" (2014), which this package calls "the paper". The network is

    f(x) = b + W z + Σ aᵢ (vᵢ·z)² + Σ cⱼ (wⱼ·z)(uⱼ·z)(vⱼ·z)

where z is the whitened input. A "unit" is a hidden neuron: a "square" (v·z)², or at depth 3 also a "cube"
(w·z)(u·z)(v·z). The paper's loop, and where to find each part:

    start from the best affine model                       planner.py (the first stage)
    repeat:                                                loop.py
        g = the loss's derivative at each row              problem.py (`Slopes`)
        v = the leading eigenvector of M = mean g z zᵀ     steps/candidates.py (cubes: steps/tensor.py)
        add the unit (v·z)² to the network                 solvers/greedy.py
        refit the output weights, a convex problem         solvers/refit.py

Read `solvers/greedy.py` first: its `step` is one iteration of that loop. The default solver,
`solvers/refined.py`, descends on all weights in place of the refit.

Around the loop, a fit chooses its penalties by validation and works on growing samples. `planner.py` lays
that out as a list of stages (defined in `plan.py`), and `loop.py` runs them.

Throughout the package, K is the number of outputs, d (the "width") the number of features, and n the number
of rows. g (the "slopes") and h (the "curvature") are the loss's first and second derivatives with respect to
the raw prediction. A "round" is one map-reduce pass, and the "driver" is the process that coordinates the
workers.
"""
