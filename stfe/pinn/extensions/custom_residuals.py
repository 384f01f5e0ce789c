"""Extension: a user-defined residual, a torch function of the fields and their derivatives on a window's grid."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...pde.problem import Problem
from ...recipes import Residual
from ...symbolic.jets import JetLayout
from ..model import Model
from ..window import Window

GRID_TIME_COUNT = 8
GRID_POINTS_PER_AXIS = {1: 128, 2: 20, 3: 8}  # by dimension


def build_residual_arguments(problem: Problem, x: Tensor, t: Tensor, u: Tensor) -> dict[str, Tensor]:
    """Return the argument of a user-defined residual: constants, coordinates, fields and their derivatives, by name.

    A field c supplies c, c_t, c_x, c_xx, the same for the other axes, and laplace_c, which is also `laplace` if c is
    the only field.

    Args:
        problem: The problem.
        x: The coordinates and then the parameters of a parametric problem, [times, points, variables].
        t: The times, [times, points]. Each result has this shape.
        u: The jets [channels, unknowns, times, points], with one second derivative for each axis.

    Raises:
        ValueError: If a field has the name of a derivative.
    """
    coordinates = problem.geometry.name_coordinates(x, t)
    arguments = {
        name: torch.full_like(t, value)
        for name, value in problem.constants.items()
        if name not in problem.parameter_ranges
    }
    arguments |= {name.lstrip("$"): values for name, values in coordinates.items()}  # parameter symbols start with $
    suffixes = "", "_t", *(f"_{axis}" for axis in problem.axes), *(f"_{axis}{axis}" for axis in problem.axes)
    for field_name, jet in zip(problem.field_names, u.unbind(1), strict=False):
        names = *(field_name + suffix for suffix in suffixes), f"laplace_{field_name}"
        if ambiguous_names := [name for name in names[1:] if name in problem.field_names]:
            raise ValueError(
                f"In residuals, {ambiguous_names[0]!r} would be both a field and a derivative of {field_name}. "
                "Rename that field."
            )
        arguments |= zip(names, (*jet, jet[-problem.dim :].sum(0)), strict=True)
    if len(problem.field_names) == 1:
        arguments["laplace"] = arguments[f"laplace_{problem.field_names[0]}"]
    return arguments


@dataclass(frozen=True, eq=False)
class CustomResidualTerm:
    """A user-defined residual on one window, as a function of theta.

    Attributes:
        function: One of the recipe's `residuals`. It returns [times, points] or [times].
        problem: The problem.
        window: The window. The methods use their argument `theta`, and not that of the window.
        x: The coordinates and parameters of the grid, [times, points, variables].
        t: The times of the grid, [times, points].
        input_jets: The result of `Model.compute_input_jets` on the flattened grid.
        network_inputs: The result of `Window.assemble_inputs` on the flattened grid.
        scale: The magnitude of u, by which the residual is divided for Levenberg–Marquardt.
    """

    function: Residual
    problem: Problem
    window: Window
    x: Tensor
    t: Tensor
    input_jets: Tensor
    network_inputs: Tensor
    scale: float

    @classmethod
    def from_window(cls, model: Model, window: Window, function: Residual, scale: float = 1.0) -> CustomResidualTerm:
        """Return the term of `function` on `window`, which follows the windows of `model`."""
        problem, theta = model.problem, window.theta
        layout = JetLayout(problem.dim, problem.dim)
        x, t = _build_grid(problem, window)
        input_jets = model.compute_input_jets(window, x, t, model.compute_final_state(x, layout), layout)
        network_inputs = window.assemble_inputs(x, t, input_jets, layout)
        return cls(
            function,
            problem,
            window,
            x=x.view(GRID_TIME_COUNT, -1, x.shape[1]).to(theta),
            t=t.view(GRID_TIME_COUNT, -1).to(theta),
            input_jets=input_jets.to(theta),
            network_inputs=network_inputs.to(theta),
            scale=scale,
        )

    @property
    def layout(self) -> JetLayout:
        """The jet channels: all first derivatives, and one second derivative for each axis."""
        return JetLayout(self.problem.dim, self.problem.dim)

    def matches_window(self, window: Window) -> bool:
        """Return whether `window` has the end time and the architecture that this term was built for."""
        return (self.window.t1, self.window.network) == (window.t1, window.network)

    def compute_residual(self, theta: Tensor) -> Tensor:
        """Return the weighted residual vector, for Levenberg–Marquardt."""
        output = self.window.network(theta, self.network_inputs, self.layout)
        return self._weight_values(self._evaluate_function(output))

    def linearize(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weighted residual vector and its Jacobian [parameters, residual entries]."""
        out = theta.new_empty(len(theta), self.t.numel())
        residual, point_jacobian = self._differentiate(theta, self._weight_values, out)
        # If `function` returns one value for each time, the derivative of that value is a sum over the points.
        return residual, point_jacobian.view(len(theta), len(residual), -1).sum(2)

    def compute_loss(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the unweighted mean square and its gradient, for Adam. It raises as `require_finite` does."""
        loss, gradient = self._differentiate(theta, lambda values: values.square().mean(), torch.empty_like(theta))
        if not loss.isfinite():
            self.require_finite(theta)
        return loss, gradient

    def require_finite(self, theta: Tensor) -> None:
        """Raise ValueError if the network's output is finite and the residual is not."""
        output = self.window.network(theta, self.network_inputs, self.layout)
        if output.isfinite().all() and not self._evaluate_function(output).isfinite().all():
            name = getattr(self.function, "__name__", "")
            raise ValueError(
                f"The residual {name} is not finite in the window that starts at t = {self.window.t0:.4g}. During "
                "training, u can leave the range of the solution, so define it for every u, for example with clamp."
            )

    def _evaluate_function(self, output: Tensor) -> Tensor:
        """Return the values of `function`, from the network's output jet."""
        u = self.window.apply_ansatz(output, self.t.ravel(), self.input_jets, self.layout).unflatten(2, self.t.shape)
        return self.function(build_residual_arguments(self.problem, self.x, self.t, u))

    def _weight_values(self, values: Tensor) -> Tensor:
        """Return `values` flattened, and scaled so that their mean square has the weight of the PDE residual's."""
        return values.ravel() * (self.window.length / self.scale / math.sqrt(values.numel()))

    def _differentiate(
        self, theta: Tensor, transform: Callable[[Tensor], Tensor], out: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return `transform` of the values of `function`, and its derivative as in `Network.differentiate`."""
        batches = [(self.network_inputs, self.layout)]
        return self.window.network.differentiate(
            theta, batches, lambda output: transform(self._evaluate_function(output)), out
        )


def _build_grid(problem: Problem, window: Window) -> tuple[Tensor, Tensor]:
    """Return x [times · points, variables] and t [times · points] at the cell centres of a uniform grid.

    In a parametric problem, each time has its own parameter instance, from a scrambled Sobol sequence.
    """
    geometry, dim, device = problem.geometry, problem.dim, window.theta.device
    cell_count = GRID_POINTS_PER_AXIS[dim]
    axis_points = (torch.arange(cell_count).double() + 0.5) / cell_count
    points = torch.cartesian_prod(*[axis_points] * dim).view(-1, dim)
    sobol = torch.quasirandom.SobolEngine(len(geometry.variable_names), scramble=True, seed=0)
    parameters = sobol.draw(GRID_TIME_COUNT).double()[:, dim:]
    unit_points = torch.cat([points.repeat(GRID_TIME_COUNT, 1), parameters.repeat_interleave(len(points), 0)], 1)
    times = window.t0 + window.length * (torch.arange(GRID_TIME_COUNT).double() + 0.5) / GRID_TIME_COUNT
    return geometry.map_from_unit_cube(unit_points).to(device), times.repeat_interleave(len(points)).to(device)
