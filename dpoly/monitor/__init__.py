"""Ways to watch a run. All of them take their figures from its one `Run`."""
