"""Pictures of error against time, in one style."""

import matplotlib.pyplot as plt
import numpy as np

DPOLY_COLOURS = ["#0b5cad", "#5aa2e6", "#173554"]
PEER_COLOURS = ["#d9730d", "#2e8b57", "#a0409b", "#b8992a", "#c23b3b", "#6b6b6b", "#1aa3a3", "#8a5a2b"]


def new_picture(panels=1):
    """A figure and its panels, each with a logarithmic axis of seconds."""
    figure, (axes,) = plt.subplots(
        1, panels, figsize=(6 + 2 * panels, 4.2), layout="constrained", squeeze=False
    )
    for each in axes:
        each.set(xscale="log", xlabel="seconds")
        each.xaxis.set_major_formatter("{x:g}")
        each.spines[["top", "right"]].set_visible(False)
        each.grid(color="0.92")
    return figure, axes


def colours(methods):
    """A colour for each method's name. dpoly's are blue."""
    ours, peers = iter(DPOLY_COLOURS), iter(PEER_COLOURS * 2)
    return {name: next(ours if name.startswith("dpoly") else peers) for name in methods}


def draw_curves(axes, curves):
    """Draw each method's list of (seconds, error), with a legend."""
    for name, colour in colours(curves).items():
        width, size = 2.5 if name.startswith("dpoly") else 1.2, 4 if len(curves[name]) > 1 else 8
        axes.plot(*np.transpose(curves[name]), "o-", color=colour, label=name, lw=width, ms=size)
    axes.legend(fontsize=8, ncols=1 + (len(curves) > 6))
