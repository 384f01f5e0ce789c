"""The baseline: DeepXDE on its own Allen–Cahn example, with the settings from its documentation.

Lu, Meng, Mao and Karniadakis, SIAM Review 63(1), 2021; the demo "Allen-Cahn equation" of DeepXDE 1.15.
"""

import os
import time
from typing import Any

import torch
from torch import Tensor

from ...pde.problem import Problem
from ...spectral.field import Field
from ...symbolic.jets import JetLayout

ADAM_STEP_COUNT = 40_000
ADAM_SNAPSHOT_COUNT = 40  # L-BFGS adds a snapshot every 1,000 steps


def build_problem() -> Problem:
    """Return the problem that DeepXDE's example solves."""
    return Problem("0.001*laplace(u) + 5*(u - u**3)", {"x": (-1, 1)}, {"value": -1}, "x**2*cos(pi*x)", 1)


def apply_hard_constraints(points: Tensor, output: Tensor) -> Tensor:
    """Return u [points, 1], which meets the initial and boundary conditions for any `output` of the network."""
    x, t = points.split(1, 1)
    return x**2 * torch.cos(torch.pi * x) + t * (1 - x**2) * output


class Snapshot(Field):
    """A copy of the DeepXDE network at one training step, evaluated like a solution."""

    error_estimate = float("nan")

    def __init__(self, network: Any) -> None:
        self.problem = build_problem()
        self.network = network
        self.weights = {name: weight.detach().clone() for name, weight in network.named_parameters()}

    def evaluate_jet(self, x: Tensor, point_indices: Tensor, t: Tensor, layout: JetLayout) -> Tensor:
        """Return u at the given points, of shape [1, 1, points]. Derivatives are not supported."""
        points = torch.cat([x[point_indices], t[:, None]], 1).to(next(iter(self.weights.values())))
        return torch.func.functional_call(self.network, self.weights, points).T[None].to(t)


def train_network(
    seed: int, adam_step_count: int = ADAM_STEP_COUNT, use_lbfgs: bool = True
) -> list[tuple[float, Field]]:
    """Train the example's network. DeepXDE sets global state, so call this in a separate process.

    Args:
        seed: The random seed.
        adam_step_count: The number of Adam steps.
        use_lbfgs: Whether L-BFGS follows Adam.

    Returns:
        Pairs of the seconds since the import of DeepXDE and a snapshot. The last snapshot is the final network.

    Raises:
        ModuleNotFoundError: If DeepXDE is not installed.
    """
    os.environ["DDE_BACKEND"] = "pytorch"
    try:
        import deepxde as dde
    except ModuleNotFoundError:
        raise ModuleNotFoundError('DeepXDE is not installed. In the checkout: pip install -e ".[benchmark]"') from None

    def compute_residual(points: Tensor, u: Tensor) -> Tensor:
        return dde.grad.jacobian(u, points, j=1) - 0.001 * dde.grad.hessian(u, points) - 5 * (u - u**3)

    class SnapshotCallback(dde.callbacks.Callback):
        def on_epoch_end(self) -> None:
            interval = max(adam_step_count // ADAM_SNAPSHOT_COUNT, 1)
            if self.model.opt_name != "adam" or self.model.train_state.step % interval == 0:
                snapshots.append((time.perf_counter() - start_time, Snapshot(network)))

    snapshots: list[tuple[float, Field]] = []
    start_time = time.perf_counter()
    dde.config.set_random_seed(seed)
    geometry = dde.geometry.GeometryXTime(dde.geometry.Interval(-1, 1), dde.geometry.TimeDomain(0, 1))
    data = dde.data.TimePDE(geometry, compute_residual, [], num_domain=8000, num_boundary=400, num_initial=800)
    network = dde.nn.FNN([2, 20, 20, 20, 1], "tanh", "Glorot normal")
    network.apply_output_transform(apply_hard_constraints)
    model = dde.Model(data, network)
    model.compile("adam", lr=1e-3, verbose=0)
    model.train(adam_step_count, callbacks=[SnapshotCallback()], verbose=0)
    if use_lbfgs:
        model.compile("L-BFGS", verbose=0)
        model.train(callbacks=[SnapshotCallback()], verbose=0)
    return [*snapshots, (time.perf_counter() - start_time, Snapshot(network))]
