"""The spatial points that all windows of a pass share, and the candidate collocation points of each window.

The state at these points is propagated from window to window, so the cost is linear in the number of windows.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..analysis.feature_sampling import concentrate_points
from ..analysis.problem_analysis import get_analysis
from ..analysis.regularization import regularize_operator
from ..analysis.residual_weights import compute_auxiliary_weights
from ..lifting.smoothing import GRID_POINT_COUNTS
from ..pde.domain import BoundaryCondition
from ..pde.operator import Operator
from ..pde.problem import Problem
from ..pinn.extensions.coordinate_encodings import CoordinateEncoding
from ..pinn.model import Model
from ..pinn.window import Window
from ..symbolic.jets import JetLayout
from .collocation import (
    CollocationBatch,
    EquationTerm,
    InitialTerm,
    TermKind,
    compute_curvature,
    compute_reference_scale,
    get_dimension_index,
    iterate_groups,
    normalize_by_mean,
    sample_by_importance,
    sum_over_fields,
)
from .means import MeanQuadrature, build_quadrature_rule, compute_time_nodes
from .smoothed_inputs import GOLDEN_RATIO_CONJUGATE, SmoothedInputBuilder

# Sizes by dimension. Boundary counts are for each face.
INTERIOR_POINT_COUNTS = (2**14, 2**16, 2**15)
BOUNDARY_POINT_COUNTS = (2**8, 2**11, 2**12)
CANDIDATES_PER_PARAMETER = (8, 14, 16)  # in the interior
BOUNDARY_CANDIDATE_COUNTS = (256, 1024, 2048)
COARSE_POINT_DIVISORS = (2, 4, 4)  # for interior points
COARSE_CANDIDATE_DIVISOR = 2
# In 2D and 3D, the points are a subset of a tensor-product grid, on which a series is about 20 times as fast.
GRID_NODES_PER_POINT = 6

# Times, as fractions τ of the window.
IMPORTANCE_TIME_FRACTION = 0.02  # the first window samples by the lifting function at this time, when layers exist
MIN_TIME_FRACTION = 1e-4  # derivatives may be singular at τ = 0
MIN_ROOT_TIME_FRACTION = 3e-3  # the same bound on √τ

# Loss weights.
PENALTY_WEIGHT = 3.0  # of boundary and initial conditions, relative to the equation
MIN_DIFFUSION_LENGTH = 1e-2  # relative to the axis, so that a boundary condition has a weight without diffusion

INTERIOR = EquationTerm(0)


@dataclass(frozen=True, eq=False)
class CollocationPointSet:
    """Fixed spatial points, with the state of `model` at its final time.

    Attributes:
        model: The accepted windows.
        field_units: As in `Scales`.
        kinds: The groups of points: `INTERIOR`, which all equations share, and then each boundary condition that no
            coordinate encoding enforces.
        counts: The number of points of each group.
        x: The points of all groups, followed by the quadrature nodes of the means [points, columns].
        volumes: For a point of a group, its quadrature weight relative to that of a uniformly distributed point. For
            a quadrature node, its weight.
        state: The jets at `x` at the end of the last window, or None before the first.
        smoothing_grid: The uniform grid from which the smoothed features are computed.
        grid_state: The values [1, unknowns, points] on that grid, or None before the first window.
        is_coarse: Whether there are fewer points and candidates, which is enough for a loose target error.
        importance_jet: The jet at `x` whose gradient and curvature concentrate the candidates.
        input_jets: `state` and the input features of the window in training. None if they depend on time: in the
            first window, and in one with `jump_responses`.
    """

    model: Model
    field_units: tuple[float, ...]
    kinds: tuple[TermKind, ...]
    counts: tuple[int, ...]
    x: Tensor
    volumes: Tensor
    state: Tensor | None
    smoothing_grid: Tensor
    grid_state: Tensor | None
    is_coarse: bool
    importance_jet: Tensor = torch.empty(0)
    input_jets: Tensor | None = None

    @classmethod
    def from_model(
        cls,
        model: Model,
        field_units: tuple[float, ...],
        encodings: tuple[CoordinateEncoding, ...],
        seed: int,
        device: torch.device,
        is_coarse: bool = False,
    ) -> CollocationPointSet:
        """Draw scrambled Sobol points, concentrate them on narrow features, and evaluate the final state of `model`."""
        problem = model.problem
        geometry = problem.geometry
        penalized_conditions = (
            condition
            for condition in geometry.boundary_conditions
            if not encodings[condition.axis].enforces_boundary(condition.side)
        )
        kinds: tuple[TermKind, ...] = (INTERIOR, *penalized_conditions)
        term_points = _sample_unit_cube(problem, kinds, seed, is_coarse)
        feature_centres = get_analysis(problem).feature_centres
        unit_points, volumes = concentrate_points(problem, feature_centres, torch.cat(term_points))
        x = geometry.map_from_unit_cube(unit_points)
        if problem.operator.means:
            x, volumes = map(torch.cat, zip((x, volumes), build_quadrature_rule(problem, is_coarse), strict=True))
        x = x.to(device)
        grid = geometry.build_uniform_grid(GRID_POINT_COUNTS[problem.dim - 1]).to(device)
        state = model.compute_final_state(x, problem.equation.layout)
        grid_state = model.compute_final_state(grid, JetLayout(problem.dim, 0))
        counts = tuple(map(len, term_points))
        return cls(model, field_units, kinds, counts, x, volumes.to(device), state, grid, grid_state, is_coarse)

    def advance_state(self, window: Window) -> CollocationPointSet:
        """Return the point set with the trained `window` appended to its model, and the state at `window.t1`."""
        model, problem = self.model, self.model.problem
        if self.input_jets is None:
            state = model.propagate_state(window, self.x, self.state, problem.equation.layout)
        else:
            state = window.compute_final_state(self.x, self.input_jets, problem.equation.layout)
        grid_state = model.propagate_state(window, self.smoothing_grid, self.grid_state, JetLayout(problem.dim, 0))
        return replace(self, model=model.append_window(window), state=state, grid_state=grid_state, input_jets=None)

    def prepare_window(
        self, window: Window, target_error: float, copy_count: int
    ) -> tuple[CollocationPointSet, Window]:
        """Return the point set for training `window`, and `window` with its smoothed features.

        Args:
            window: The next window.
            target_error: In the units of u. It sets the accuracy of the smoothed features.
            copy_count: The number of smoothed copies of the window's initial state.
        """
        window = self._create_input_builder(target_error).attach_features(window, copy_count)
        return self.compute_window_inputs(window), window

    def prepare_perturbed_window(self, trained: Window, target_error: float) -> tuple[CollocationPointSet, Window]:
        """Return the result of `prepare_window` for a window that was trained on slightly different constants."""
        window = self._create_input_builder(target_error).recompute_features(trained)
        return self.compute_window_inputs(window), window

    def _create_input_builder(self, target_error: float) -> SmoothedInputBuilder:
        target_errors = [target_error * unit for unit in self.field_units]
        return SmoothedInputBuilder(self.model, self.smoothing_grid, self.grid_state, self.x, target_errors)

    def compute_window_inputs(self, window: Window) -> CollocationPointSet:
        """Return the point set with the `importance_jet` and the `input_jets` of `window`."""
        layout = self.model.problem.equation.layout
        t = torch.zeros_like(self.x[:, 0])
        if self.state is None:
            early_time = t + IMPORTANCE_TIME_FRACTION * window.length
            return replace(self, importance_jet=self.model.evaluate_initial_state(self.x, early_time, layout))
        if window.jump_responses:
            early_time = t + window.t0 + IMPORTANCE_TIME_FRACTION * window.length
            input_jets = self.model.compute_input_jets(window, self.x, early_time, self.state, layout)
            return replace(self, importance_jet=input_jets[:, : window.network.output_count])
        input_jets = self.model.compute_input_jets(window, self.x, t, self.state, layout)
        return replace(self, importance_jet=self.state, input_jets=input_jets)

    def sample_candidates(
        self, window: Window, margin: float, generator: torch.Generator, count_factor: int = 1
    ) -> CollocationBatch:
        """Return space-time points for `window`, concentrated where `importance_jet` is steep or curved.

        Each residual is weighted to the error that it causes, relative to `compute_reference_scale`.

        Args:
            window: The window for which this point set was prepared.
            margin: The distance from the limits of the domain of `rhs` beyond which it is regularized, in units of u.
            generator: The source of random numbers.
            count_factor: Multiplies the usual number of candidates.
        """
        problem = self.model.problem
        layout = problem.equation.layout
        (_, interior_rows), *boundary_rows = iterate_groups(self.kinds, self.counts)
        equation_terms = map(EquationTerm, range(problem.operator.unknown_count))
        term_rows: dict[TermKind, slice] = dict.fromkeys(equation_terms, interior_rows)
        term_rows.update(boundary_rows)
        if window.has_initial_loss:
            term_rows.update(dict.fromkeys(map(InitialTerm, range(problem.operator.field_count)), interior_rows))

        term_indices, term_weights, term_times = [], [], []
        for kind, rows in term_rows.items():
            count = count_factor * self._count_candidates(window, kind)
            gradient_norm = sum_over_fields(self.importance_jet[layout.gradient_channels, :, rows].norm(dim=0), window)
            curvature = compute_curvature(self.importance_jet[..., rows], window, layout)
            importance = 1 + (normalize_by_mean(gradient_norm) + normalize_by_mean(curvature)) / 2
            index, space_weights = sample_by_importance(importance, count, generator)
            index = rows.start + index
            tau, time_weights = (values.to(space_weights) for values in _sample_times(window, kind, count, generator))
            space_weights = space_weights * self.volumes[index].sqrt()
            point_weight = self.compute_term_weight(window, kind) / math.sqrt(rows.stop - rows.start)
            term_indices.append(index)
            term_weights.append(point_weight * space_weights * time_weights)
            term_times.append(window.t0 + window.length * tau)

        selected = torch.cat(term_indices)
        t = torch.cat(term_times)
        operator = regularize_operator(problem, [margin * unit for unit in self.field_units])
        return CollocationBatch(
            problem,
            operator,
            window,
            tuple(term_rows),
            tuple(map(len, term_indices)),
            self.x[selected],
            t,
            self._select_input_jets(window, selected, t),
            torch.cat(term_weights),
            self.field_units,
            self._build_mean_quadrature(window, operator) if operator.means else None,
        )

    def _select_input_jets(self, window: Window, indices: Tensor, t: Tensor) -> Tensor:
        """Return the input jets of `window` at the points `x[indices]` and the times `t`."""
        if self.input_jets is None:
            state = None if self.state is None else self.state[..., indices]
            return self.model.compute_input_jets(window, self.x[indices], t, state, self.model.problem.equation.layout)
        return self.input_jets[..., indices]

    def _build_mean_quadrature(self, window: Window, operator: Operator) -> MeanQuadrature:
        node_indices = torch.arange(sum(self.counts), len(self.x), device=self.x.device)
        times = compute_time_nodes(self.model.problem, window).to(self.x)
        indices, t = node_indices.repeat(len(times)), times.repeat_interleave(len(node_indices))
        input_jets = self._select_input_jets(window, indices, t)
        weights = self.volumes[node_indices]
        return MeanQuadrature(self.model.problem, operator, window, self.x[indices], t, input_jets, weights)

    def _count_candidates(self, window: Window, kind: TermKind) -> int:
        problem = self.model.problem
        dimension_index = get_dimension_index(problem)
        count = CANDIDATES_PER_PARAMETER[dimension_index] * window.network.parameter_count
        if isinstance(kind, BoundaryCondition):
            count = BOUNDARY_CANDIDATE_COUNTS[dimension_index]
        count = round(count / math.sqrt(problem.operator.unknown_count))
        return count // COARSE_CANDIDATE_DIVISOR if self.is_coarse else count

    def compute_term_weight(self, window: Window, kind: TermKind) -> float:
        """Return the factor from the rms residual of a loss term to the error that it causes, over the reference scale.

        An equation's residual acts for the length of the window, and its stiffness weights convert its units. A
        boundary residual affects u within one diffusion length.
        """
        problem = self.model.problem
        scale = compute_reference_scale(window, self.field_units)
        if isinstance(kind, EquationTerm):
            return window.length / scale
        field = min(kind.unknown, problem.operator.field_count - 1)
        if kind.unknown == field:
            scale *= self.field_units[field]
        else:
            auxiliary_weights = compute_auxiliary_weights(problem, window.length, self.field_units)
            scale /= window.length * float(auxiliary_weights[kind.unknown - problem.operator.field_count])
        if isinstance(kind, InitialTerm):
            return PENALTY_WEIGHT / scale
        lower, upper = problem.geometry.bounds[kind.axis]
        diffusivity = get_analysis(problem).estimate_diffusivities(field, window.length)[kind.axis]
        diffusion_length = math.sqrt(diffusivity * window.length)
        relative_length = min(max(diffusion_length / (upper - lower), MIN_DIFFUSION_LENGTH), 1)
        unit_conversion = 1 if kind.is_dirichlet else relative_length * (upper - lower)  # from a derivative to u
        return PENALTY_WEIGHT * math.sqrt(relative_length) * unit_conversion / scale


def _sample_times(window: Window, kind: TermKind, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return `count` normalized times τ in [0, 1], and the weights of residuals at those times.

    The times are quasi-uniform in the network's time input, which is τ or √τ. In the second case, the equation's
    residual is measured per unit of √τ, and the weights of a boundary residual restore its mean over τ. The first
    multiplies a residual by dτ/d√τ; the second multiplies its square by that.
    """
    multiples = GOLDEN_RATIO_CONJUGATE * torch.arange(count, dtype=torch.float64)
    uniform = (multiples + torch.rand((), generator=generator)) % 1
    if isinstance(kind, InitialTerm):
        return torch.zeros_like(uniform), torch.ones_like(uniform)
    if window.time_exponent == 1:
        return uniform.clamp(min=MIN_TIME_FRACTION), torch.ones_like(uniform)
    root_tau = uniform.clamp(min=MIN_ROOT_TIME_FRACTION)
    tau_derivative = 2 * root_tau
    return root_tau**2, tau_derivative if isinstance(kind, EquationTerm) else tau_derivative.sqrt()


def _sample_unit_cube(problem: Problem, kinds: tuple[TermKind, ...], seed: int, is_coarse: bool) -> list[Tensor]:
    """Return Sobol points for each of `kinds`: in the unit cube, or on the face of a boundary condition.

    They are sorted by the sum of their coordinates, so that sampling stratified by index is also stratified in space.
    """
    dimension_index, dim = get_dimension_index(problem), problem.dim
    interior_count = INTERIOR_POINT_COUNTS[dimension_index] // (
        COARSE_POINT_DIVISORS[dimension_index] if is_coarse else 1
    )
    node_count = int((GRID_NODES_PER_POINT * interior_count) ** (1 / dim))
    jitter = torch.rand(node_count, dim, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    nodes = (torch.arange(node_count)[:, None] + jitter) / node_count
    term_points = []
    for index, kind in enumerate(kinds):
        is_boundary = isinstance(kind, BoundaryCondition)
        sobol = torch.quasirandom.SobolEngine(len(problem.geometry.variable_names), scramble=True, seed=seed + index)
        points = sobol.draw(
            BOUNDARY_POINT_COUNTS[dimension_index] if is_boundary else interior_count, dtype=nodes.dtype
        )
        points[:, :dim] = nodes.gather(0, (points[:, :dim] * node_count).long())
        if isinstance(kind, BoundaryCondition):
            points[:, kind.axis] = kind.side
        term_points.append(points[points.sum(1).argsort()])
    return term_points
