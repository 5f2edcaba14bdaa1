"""The building blocks of a solver's step. They run on the driver, and reach the data through passes of kernels."""
