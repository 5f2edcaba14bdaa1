"""The passes over the data that come before a fit, and what they decide."""
