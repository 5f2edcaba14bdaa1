"""Ways to watch a fit. All of them consume its records."""
