"""How steeply the prediction depends on each feature, over the training rows."""

import math
from dataclasses import replace

import numpy as np

from dpoly.geco.problem import Problem
from dpoly.geco.steps.preconditioner import curvature_moments
from dpoly.linalg.krylov import Floats
from dpoly.losses.squared import Squared
from dpoly.models.network import Network


def sensitivity(problem: Problem, network: Network) -> Floats:
    """The root mean square of ‖∂f/∂xⱼ‖ for each j, from one round on a sample.

    The derivative is the layer's transpose times a short vector, whose second moments are the
    curvature of the squared loss.
    """
    network = network.balanced()
    gram = curvature_moments(replace(problem, loss=Squared(), deadline=math.inf), network)[1]
    layer = problem.to_x(network).layer
    return np.sqrt(np.maximum(np.einsum("ij,ij->j", gram @ layer, layer), 0))
