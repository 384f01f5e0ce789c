"""Networks that were trained without this package, for `estimate_error`. `benchmarks/external_networks.py` trains them.

Their weights are NumPy arrays in data/networks/, so loading them needs neither DeepXDE nor any code from a file.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .. import experiments, standard_problems
from ..interop.module_error import ModuleError
from ..pde.problem import Problem
from ..spectral.error_measures import Truth, error
from ..spectral.field import ExactFormulas, Field, build_evaluation_grid
from .store import get_data_directory
from .table import Table
from .timing import deepxde_baseline

RESIDUAL_TIME_COUNT = 51
BURGERS_SOLUTION = "0.2*pi*exp(-0.1*pi**2*t)*sin(pi*x)/(1.2 + exp(-0.1*pi**2*t)*cos(pi*x))"  # by Cole and Hopf
BURGERS = Problem(
    "0.1*laplace(u) - u*d_dx(u)", {"x": (-1, 1)}, "periodic", "0.2*pi*sin(pi*x)/(1.2 + cos(pi*x))", t_end=1
)
FISHER_SOLUTION = "(1 + exp(x/sqrt(6) - 5*t/6))**-2"  # by Ablowitz and Zeppetella
FISHER = Problem(
    "laplace(u) + u*(1 - u)", {"x": (-3, 3)}, {"value": "exact"}, "exact", 2, definitions={"exact": FISHER_SOLUTION}
)
HEAT_SOLUTION = "exp(-0.1*pi**2*t)*cos(pi*x)"
HEAT = Problem("0.1*laplace(u)", {"x": (0, 1)}, "neumann", "cos(pi*x)", t_end=1)


class Perceptron(torch.nn.Sequential):
    """A tanh network for `problem`, with three hidden layers of this `width`."""

    def __init__(self, problem: Problem, width: int) -> None:
        sizes = problem.dim + 1, width, width, width, len(problem.field_names)
        layers = [layer for pair in pairwise(sizes) for layer in (torch.nn.Linear(*pair), torch.nn.Tanh())]
        super().__init__(*layers[:-1])


class ConstrainedPerceptron(Perceptron):
    """The network of DeepXDE's example, whose initial and boundary conditions are hard constraints."""

    def forward(self, points: Tensor) -> Tensor:
        """Return u [points, 1] at `points` [points, 2]."""
        return deepxde_baseline.apply_hard_constraints(points, super().forward(points))


@dataclass(frozen=True)
class TrainingCase:
    """A problem and an architecture, of which snapshots from one training run are stored.

    Attributes:
        name: The stem of the file of the snapshots.
        problem: The problem.
        exact: Its exact solution, if that is known.
        width: The width of the hidden layers.
        network_class: The architecture.
    """

    name: str
    problem: Problem
    exact: ExactFormulas | None = None
    width: int = 16
    network_class: type[Perceptron] = Perceptron

    @property
    def path(self) -> Path:
        """The file of the snapshots."""
        return get_data_directory() / "networks" / f"{self.name}.npz"

    def build_network(self) -> Perceptron:
        """Return a network with random weights."""
        return self.network_class(self.problem, self.width)

    def save_snapshots(self, snapshots: Mapping[str, Tensor]) -> None:
        """Write the parameter vector of each snapshot, by label."""
        self.path.parent.mkdir(exist_ok=True)
        arrays = {label: weights.numpy() for label, weights in snapshots.items()}
        np.savez(self.path, allow_pickle=False, **arrays)

    def load_networks(self) -> dict[str, Perceptron]:
        """Return each stored snapshot by label, in the precision of its training."""
        networks = {}
        with np.load(self.path) as snapshots:
            for label, weights in snapshots.items():
                networks[label] = self.build_network()
                torch.nn.utils.vector_to_parameters(torch.from_numpy(weights), networks[label].parameters())
        return networks


DEEPXDE = TrainingCase("deepxde", deepxde_baseline.build_problem(), width=20, network_class=ConstrainedPerceptron)
PLAIN_BURGERS = TrainingCase("burgers", BURGERS, BURGERS_SOLUTION, width=32)
PLAIN_ALLEN_CAHN = TrainingCase("allen_cahn", experiments.benchmark(), width=32)
SUPERVISED_CASES = (
    TrainingCase("fisher_fit", FISHER, FISHER_SOLUTION),
    TrainingCase("heat_fit", HEAT, HEAT_SOLUTION),
    TrainingCase("burgers_fit", BURGERS, BURGERS_SOLUTION),
    TrainingCase("hump_fit", experiments.hump()),
    TrainingCase("kdv_fit", standard_problems.kdv(t_end=0.3)),
    TrainingCase("cahn_hilliard_fit", standard_problems.cahn_hilliard_1d(eps=0.1)),
    TrainingCase("wave_fit", standard_problems.wave(t_end=0.25), standard_problems.WAVE_SOLUTION),
    TrainingCase("front_2d_fit", experiments.manufactured(), experiments.FRONT),
)


def tabulate_estimates(results: Mapping[str, ModuleError], truth: Truth) -> Table:
    """Return a table of the residual, the true error, the estimate and its parts, for each of `results` by label."""
    rows = []
    for label, result in results.items():
        values = _compute_mean_square_residual(result.approximation), error(result.approximation, truth), result.total
        # A negligible part is rounding noise, whose digits depend on the machine.
        parts = [f"{part:.1e}" if part > 1e-6 * result.total else "0" for part in result.parts.values()]
        rows.append([label, *(f"{value:.1e}" for value in values), *parts])
    return Table(["Network", "Mean square residual", "True error", "Estimate", "Equation", "Initial", "Boundary"], rows)


def _compute_mean_square_residual(field: Field) -> float:
    """Return the equation term of the usual PINN loss on a uniform grid, for a problem with one field."""
    grid = build_evaluation_grid(field.problem, times=RESIDUAL_TIME_COUNT)
    return float(np.mean(field.evaluate(f"d_dt(u) - ({field.problem.rhs})", **grid) ** 2))
