"""The solvers, one in each module, as listed in `settings.SOLVERS`.

Each module has a function `step(problem, network, settings, effort, rng)`, which is one iteration of GECO: it
adds the best new units and refits. It returns the new network and a `Progress`. The solvers differ in what
they refit: `greedy` (the paper's) the output weights, `corrective` the quadratic form over the units' span,
and `refined` (the default) all weights.
"""
