"""The parts of a solver's step, which run on the driver and call kernels in rounds."""
