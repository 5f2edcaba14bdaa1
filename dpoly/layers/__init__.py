"""Product layers: their stochastic descent, and their mix with GECO's network."""
