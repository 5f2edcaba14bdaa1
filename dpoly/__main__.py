"""Runs the command-line interface as `python -m dpoly`."""

from dpoly.cli import main

if __name__ == "__main__":
    main()
