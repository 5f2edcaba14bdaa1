"""The solvers, one in each file, which `settings.SOLVERS` lists. Each has a `step` that adds units and refits."""
