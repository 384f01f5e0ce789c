"""The stronger baseline: scimba's natural-gradient training, with its JAX back end, on DeepXDE's Allen–Cahn example.

The settings are the best that short trials with scimba 1.4.1 found. It computes in double precision.
"""

import math
import time
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
lazy import jax
lazy from scimba_jax.domains.meshless_domains.domains_1d import Segment1D
lazy from scimba_jax.nonlinear_approximation.approximation_spaces.approximation_spaces import ApproximationSpace
lazy from scimba_jax.nonlinear_approximation.integration.monte_carlo import DomainSampler, TensorizedSampler
lazy from scimba_jax.nonlinear_approximation.integration.monte_carlo_time import UniformTimeSampler
lazy from scimba_jax.nonlinear_approximation.networks.mlp import MLP
lazy from scimba_jax.nonlinear_approximation.numerical_solvers.projectors import Projector
lazy from scimba_jax.physical_models.temporal_pde.allen_cahn import AllenCahnND

from ...spectral.field import Field, build_evaluation_grid
from ..grid_field import GridField
from .deepxde_baseline import build_problem

NETWORK_SETTINGS = {
    "hidden_sizes": [16] * 4,
    "activation": "tanh",
    "embedding": "fourier",
    "embedding_axes": (1,),  # the inputs are (t, x)
    "n_fourier_features": 4,
    "fourier_features_std": 1.0,
}
OPTIMIZER_SETTINGS = {
    "optimizer": "ENG",
    "linesearch": "armijo",
    "matrix_regularization": 1e-5,
    "adaptive_matrix_regularization": True,
}
COLLOCATION_POINT_COUNT = 2000  # resampled at each step
SNAPSHOT_TIME_RATIO = 1.02  # the minimum ratio between the times of successive snapshots


def train_network(seed: int, max_seconds: float) -> list[tuple[float, Field]]:
    """Train scimba's network. JAX sets global state, so call this in a separate process.

    Args:
        seed: The random seed.
        max_seconds: The CPU seconds after which no step begins.

    Returns:
        Pairs of the CPU seconds since the imports, including compilation, and a snapshot on the test grid. A snapshot
        is the network with the lowest loss so far, which is the one that scimba's `Projector.project` returns.

    Raises:
        ModuleNotFoundError: If scimba is not installed.
    """
    if not find_spec("scimba_jax"):
        raise ModuleNotFoundError('scimba is not installed. In the checkout: pip install -e ".[benchmark]"')
    _ = Projector, AllenCahnND, Segment1D, MLP  # resolves the lazy imports before the clock starts
    start_time = time.process_time()
    network_key, key = jax.random.split(jax.random.PRNGKey(seed))
    projector = _build_projector(network_key)
    take_step = projector.build_one_step_optim(COLLOCATION_POINT_COUNT)
    space, optimizer = projector.space, projector.optimizer
    best_space, best_loss = space, math.inf
    snapshots: list[tuple[float, Any]] = []
    seconds = 0.0
    while seconds < max_seconds:
        losses, space, key, optimizer = take_step(space, key, optimizer)
        if (loss := float(losses["total"])) < best_loss:
            best_space, best_loss = space, loss
        seconds = time.process_time() - start_time
        if not snapshots or seconds >= min(SNAPSHOT_TIME_RATIO * snapshots[-1][0], max_seconds):
            snapshots.append((seconds, best_space))
    return [(seconds, _tabulate_space(projector, space)) for seconds, space in snapshots]


def _build_projector(key: Any) -> Any:
    """Return scimba's solver for the problem of `build_problem`, with a network initialized from the JAX `key`."""

    def apply_hard_constraints(output: Any, t: Any, x: Any) -> Any:
        return x**2 * jax.numpy.cos(math.pi * x) + t * (1 - x**2) * output

    domain, interval = Segment1D((-1.0, 1.0), is_main_domain=True), (0.0, 1.0)
    model = AllenCahnND(domain, interval, epsilon_sq=0.001, alpha=5.0, bc=None, ic=None)
    network = MLP(2, 1, key=key, **NETWORK_SETTINGS)
    space = ApproximationSpace({"x": 1}, [(network, "scalar", None)], "t_x", post_processing=apply_hard_constraints)
    sampler = TensorizedSampler([UniformTimeSampler(interval), DomainSampler(domain)], "t_x", bc=False, ic=False)
    return Projector(model, space, sampler, **OPTIMIZER_SETTINGS)


def _tabulate_space(projector: Any, space: Any) -> GridField:
    """Return the network of the approximation `space` on the test grid."""
    problem = build_problem()
    grid = build_evaluation_grid(problem)
    t, x = np.broadcast_arrays(grid["t"], grid["x"])
    values = projector.evaluator.evaluate_variables(space, t.reshape(-1, 1), x.reshape(-1, 1))
    return GridField(problem, torch.from_numpy(np.array(values).reshape(1, *t.shape)))
