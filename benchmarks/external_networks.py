"""Compare `stfe.estimate_error` with the true error, on networks that were trained without the solver.

By default it scores the snapshots in data/networks/. The training runs are short on purpose: their snapshots cover
errors from order 1 downwards.
"""

import argparse
import csv
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, jacrev, vmap
from torch.nn.utils import parameters_to_vector

import stfe
from stfe.lab import store
from stfe.lab.external_networks import DEEPXDE, PLAIN_ALLEN_CAHN, PLAIN_BURGERS, SUPERVISED_CASES, TrainingCase
from stfe.lab.table import Table
from stfe.lab.timing import deepxde_baseline

type Snapshots = dict[str, Tensor]  # parameter vectors, by label

CASES = {case.name: case for case in (DEEPXDE, PLAIN_BURGERS, PLAIN_ALLEN_CAHN, *SUPERVISED_CASES)}
RESULT_PATH = store.ROOT / "docs" / "torch.csv"
REFERENCE_TOL = 1e-7
ADAM_STEP_COUNT = 300
PINN_ITERATIONS = (100, 500, 3000)  # of L-BFGS, after which a snapshot is taken
FIT_STEPS = (20, 150)  # of Levenberg–Marquardt, likewise


def draw_points(problem: stfe.Problem, count: int) -> Tensor:
    """Return uniformly random points [count, dim + 1] in space and time."""
    lower, upper = torch.tensor([*problem.domain.values(), (0, problem.t_end)], dtype=torch.float64).T
    return lower + (upper - lower) * torch.rand(count, problem.dim + 1, dtype=torch.float64)


def minimize_loss(
    network: torch.nn.Module, compute_loss: Callable[[], Tensor], iterations: tuple[int, ...]
) -> Snapshots:
    """Train by Adam and then by L-BFGS, and return snapshots after Adam and after each number of `iterations`."""

    def compute_gradient() -> Tensor:
        network.zero_grad()
        loss = 1e4 * compute_loss()  # L-BFGS has absolute thresholds
        loss.backward(inputs=list(network.parameters()))
        return loss

    adam = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(ADAM_STEP_COUNT):
        adam.step(compute_gradient)  # type: ignore[arg-type]
    snapshots = {f"Adam {ADAM_STEP_COUNT}": parameters_to_vector(network.parameters()).detach()}
    lbfgs = torch.optim.LBFGS(network.parameters(), history_size=30, line_search_fn="strong_wolfe", tolerance_change=0)
    for previous, count in zip((0, *iterations), iterations, strict=False):
        lbfgs.param_groups[0].update(max_iter=count - previous, max_eval=2 * count)
        lbfgs.step(compute_gradient)
        snapshots[f"L-BFGS {count}"] = parameters_to_vector(network.parameters()).detach()
    return snapshots


def train_pinn(case: TrainingCase) -> Snapshots:
    """Train a plain PINN in single precision, with penalty terms, for a scalar problem on a periodic interval."""
    problem, network = case.problem, case.build_network()
    points = draw_points(problem, 1200).float()
    initial, lower, upper = points[:100], points[100:150], points[150:200]
    x_min, x_max = problem.domain["x"]
    initial[:, 0], initial[:, 1] = torch.linspace(x_min, x_max, len(initial)), 0
    lower[:, 0], upper[:, 0], upper[:, 1] = x_min, x_max, lower[:, 1]
    initial_values = problem.equation.initial_state({"x": initial[:, 0]}).float()
    points.requires_grad_()

    def compute_loss() -> Tensor:
        u = network(points)[:, 0]
        u_x, u_t = torch.autograd.grad(u.sum(), points, create_graph=True)[0].T
        u_xx = torch.autograd.grad(u_x.sum(), points, create_graph=True)[0][:, 0]
        residuals = [u_t - problem.equation.rhs({"u": u, "u_x": u_x, "u_xx": u_xx}), u[:100] - initial_values]
        residuals += [values[100:150] - values[150:200] for values in (u, u_x)]
        return torch.stack([residual.square().mean() for residual in residuals]).sum()

    return minimize_loss(network, compute_loss, PINN_ITERATIONS)


def fit_truth(case: TrainingCase) -> Snapshots:
    """Fit a network to samples of the true solution in double precision, by Adam and then by Levenberg–Marquardt."""
    problem, network = case.problem, case.build_network().double()
    points = draw_points(problem, 1500 * problem.dim // len(problem.field_names))
    coordinates = dict(zip((*problem.axes, "t"), points.T.numpy(), strict=True))
    values = torch.from_numpy(np.stack(compute_truth(case).evaluate_formulas(problem.field_names, coordinates), 1))
    scales = values.std(0)
    snapshots = minimize_loss(network, lambda: ((network(points) - values) / scales).square().mean(), ())
    shapes = {name: parameter.shape for name, parameter in network.named_parameters()}

    def compute_residuals(weights: Tensor, x: Tensor = points, expected: Tensor = values) -> Tensor:
        parts = zip(shapes.items(), weights.split([shape.numel() for shape in shapes.values()]), strict=True)
        parameters = {name: part.view(shape) for (name, shape), part in parts}
        return ((functional_call(network, parameters, x) - expected) / scales).ravel()

    (weights,), damping = snapshots.values(), 1.0
    for step in range(1, FIT_STEPS[-1] + 1):
        jacobian = vmap(jacrev(compute_residuals), (None, 0, 0))(weights, points, values).flatten(0, 1)
        residuals, gram = compute_residuals(weights), jacobian.T @ jacobian
        while True:
            trial = weights - torch.linalg.solve(gram + damping * torch.eye(len(gram)), jacobian.T @ residuals)
            if compute_residuals(trial).norm() <= residuals.norm():
                break
            damping *= 4
        weights, damping = trial, damping / 3
        if step in FIT_STEPS:
            snapshots[f"LM {step}"] = weights
    return snapshots


def train_deepxde() -> Snapshots:
    """Run DeepXDE's example, with 1,000 of its 40,000 Adam steps and 4,000 of its 15,000 L-BFGS iterations."""
    os.environ["DDE_BACKEND"] = "pytorch"
    import deepxde

    deepxde.optimizers.set_LBFGS_options(maxiter=4000)
    snapshots: list[Any] = [snapshot for _, snapshot in deepxde_baseline.train_network(0, 1000)]
    indices = {"Adam 250": 9, "Adam 1000": 39, "L-BFGS 1000": 40, "L-BFGS 2000": 41, "L-BFGS 4000": -1}
    return {label: parameters_to_vector(snapshots[index].weights.values()) for label, index in indices.items()}


def compute_truth(case: TrainingCase) -> Any:
    """Return the exact solution of `case`, or else a reference solution."""
    return stfe.Exact(case.problem, case.exact) if case.exact else stfe.reference(case.problem, REFERENCE_TOL)


def score_networks(case: TrainingCase) -> Iterator[dict[str, Any]]:
    """Yield the true error, the estimate, its parts and its CPU time for each stored snapshot of `case`."""
    truth = compute_truth(case)
    for label, network in case.load_networks().items():
        start_time = time.process_time()
        result = stfe.estimate_error(case.problem, network)
        seconds = time.process_time() - start_time
        errors = {"true": stfe.error(result.approximation, truth), "estimate": result.total, **result.parts}
        row = {"case": case.name, "snapshot": label} | {name: f"{value:.2e}" for name, value in errors.items()}
        yield row | {"ratio": f"{result.total / errors['true']:.2f}", "seconds": f"{seconds:.1f}"}


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=CASES, help="the cases; by default all")
    parser.add_argument("--train", action="store_true", help="first train them, and rewrite data/networks/")
    parser.add_argument("--publish", action="store_true", help="write the results to docs/torch.csv")
    arguments = parser.parse_args()
    rows: list[dict[str, Any]] = []
    for case in map(CASES.__getitem__, arguments.names or CASES):
        if arguments.train:
            torch.manual_seed(0)
            train_case = fit_truth if case in SUPERVISED_CASES else train_pinn
            case.save_snapshots(train_deepxde() if case is DEEPXDE else train_case(case))
        rows += score_networks(case)
    print(Table(list(rows[0]), [list(row.values()) for row in rows]))
    if arguments.publish:
        with RESULT_PATH.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main()
