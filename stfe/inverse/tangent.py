"""Sensitivities of a trained model to changes of its problem, from one linear system per window, without training.

In a window, the change of u is the change of its initial state plus the change of the network's output under a step in
its parameters. The network keeps its trained inputs. The step restores the window's residuals to first order, and one
factorization of their Jacobian serves all changes of the problem.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..adaptive import initialization, levenberg_marquardt
from ..adaptive.collocation import CollocationBatch, TermKind, compute_reference_scale
from ..adaptive.point_set import CollocationPointSet
from ..analysis.problem_analysis import get_analysis
from ..analysis.regularization import regularize_operator
from ..lifting.auxiliary import add_auxiliary_liftings
from ..lifting.principal_part import compute_principal_part
from ..lifting.projection import build_heat_series
from ..pde.operator import Operator
from ..pde.problem import Problem
from ..pde.residuals import name_variables
from ..pinn.model import Model
from ..pinn.window import Window
from ..solution import Solution
from ..symbolic.expression import Expression, find_function_calls
from ..symbolic.jets import JetLayout
from ..tabulated.samples import Samples
from ..util.arrays import Array
from ..util.deadline import check_deadline
from ..util.run_config import create_generator

POINTS_PER_PARAMETER = 3  # interior collocation points per network parameter
DAMPING = 1e-8  # of the pseudoinverse of the Jacobian
PARAMETER_INCREMENT = 1e-7  # of a finite difference of the network, relative to the scales of its parameters
# Relative to a field's scale. It is small, so that the series depend smoothly on the constants.
LIFTING_TRUNCATION_ERROR = 1e-6
RELATIVE_REGULARIZATION_MARGIN = 1e-4
ROWS_PER_BLOCK = 2**15  # points at which the changes are evaluated together


def can_compute_changes(solution: Solution) -> bool:
    """Return whether `solution` is free of flux conditions and degenerate fronts, which `compute_changes` omits."""
    return not (solution.problem.operator.fluxes or any(window.front_profile for window in solution.model.windows))


def compute_changes(
    solution: Solution, problems: Sequence[Problem], coordinates: Mapping[str, Array]
) -> dict[str, Array]:
    """Return the first-order change [problems, rows] of each field, by name, from `solution` to each of `problems`.

    The changes leave the residuals as they are, so they contain no change of the solver's error.

    Args:
        solution: A solution by the precise recipe.
        problems: Problems whose constants or functions differ slightly from those of `solution`.
        coordinates: The points: one array [rows] for each spatial axis and for t, by name.
    """
    model = solution.model
    initial_changes = InitialChanges.from_problems(model, problems)
    steps = _compute_parameter_steps(model, problems, initial_changes)
    points = torch.as_tensor(np.column_stack([coordinates[name] for name in (*model.problem.axes, "t")]))
    blocks = [
        _evaluate_changes(model, initial_changes, steps, block[:, :-1], block[:, -1])
        for block in points.to(solution.device).split(ROWS_PER_BLOCK)
    ]
    return dict(zip(model.problem.field_names, torch.cat(blocks, -1).transpose(0, 1).cpu().numpy(), strict=False))


@dataclass(frozen=True)
class InitialChanges:
    """The changes of the first window's initial state, which includes the lifting functions.

    Attributes:
        count: The number of perturbed problems.
        base: A model of the unperturbed problem, without windows.
        perturbed: The same for each problem that changes the initial state, by its index.
    """

    count: int
    base: Model
    perturbed: dict[int, Model]

    @classmethod
    def from_problems(cls, model: Model, problems: Sequence[Problem]) -> InitialChanges:
        """Build the lifting functions that `model` has for each of `problems` that needs its own."""
        window = model.windows[0]

        def build_model(problem: Problem) -> Model:
            check_deadline()
            liftings = {
                field: build_heat_series(problem, LIFTING_TRUNCATION_ERROR * scale, window.theta.device, field)
                for field, scale in enumerate(window.scales[: window.field_count])
                if field in model.liftings
            }
            return Model(problem, add_auxiliary_liftings(problem, liftings))

        perturbed = {
            index: build_model(problem)
            for index, problem in enumerate(problems)
            if _changes_initial_state(model.problem, problem)
        }
        return cls(len(problems), build_model(model.problem) if perturbed else model, perturbed)

    def evaluate_jets(self, window: Window, x: Tensor, t: Tensor, layout: JetLayout) -> Tensor:
        """Return the changes [problems, channels, unknowns, points] at `x` and `t` in the first `window`."""
        changes = x.new_zeros(self.count, layout.channel_count, window.network.output_count, len(x))
        if self.perturbed:
            window = replace(window, input_features=())
            base_jets = self.base.compute_input_jets(window, x, t, None, layout)
            for index, model in self.perturbed.items():
                check_deadline()
                changes[index] = model.compute_input_jets(window, x, t, None, layout) - base_jets
        return changes


def _changes_initial_state(base: Problem, problem: Problem) -> bool:
    """Return whether `problem` needs its own initial state and lifting functions.

    A function in the principal part changes it only locally, which a lifting function could not follow.
    """

    def list_formulas(item: Problem) -> list[Expression]:
        states = zip(item.initial_by_field.values(), item.equation.initial_fields, strict=True)
        formulas = [formula for state, formula in states if not isinstance(state, Samples)]
        return [*formulas, *(condition.formula for condition in item.geometry.boundary_conditions)]

    formulas = list_formulas(base)
    if problem.constants == base.constants:
        called_names = {name for formula in formulas for name, _ in find_function_calls(formula)}
        return any(problem.functions[name] != base.functions[name] for name in called_names)
    return (
        list_formulas(problem) != formulas
        or problem.operator.auxiliaries != base.operator.auxiliaries
        or any(
            compute_principal_part(problem, field) != compute_principal_part(base, field)
            for field in range(base.operator.field_count)
        )
    )


@dataclass
class ChangePropagator:
    """The state of `model` and its changes at fixed spatial points, which advance from window to window.

    Attributes:
        x: The points [points, dim].
        state: The jets at the start of the current window; None in the first.
        state_changes: Their changes [problems, channels, unknowns, points]; None in the first window.
    """

    model: Model
    initial_changes: InitialChanges
    x: Tensor
    layout: JetLayout
    state: Tensor | None = None
    state_changes: Tensor | None = None

    def evaluate_state_changes(self, window: Window, indices: Tensor, t: Tensor) -> Tensor:
        """Return the changes of the initial state of the current `window`, at `x[indices]` and `t`."""
        if self.state_changes is None:
            return self.initial_changes.evaluate_jets(window, self.x[indices], t, self.layout)
        return self.state_changes[..., indices]

    def evaluate_jets(self, window: Window, steps: Tensor, indices: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return the jets of u at `x[indices]` and `t`, and their changes under `steps` [problems, parameters]."""
        x, state = self.x[indices], None if self.state is None else self.state[..., indices]
        input_jets = self.model.compute_input_jets(window, x, t, state, self.layout)
        u = window.evaluate_jet(x, t, input_jets, self.layout)
        changes = self.evaluate_state_changes(window, indices, t)
        lengths = (steps / initialization.compute_parameter_scales(window)).abs().amax(1) / PARAMETER_INCREMENT
        for change, step, length in zip(changes, steps, lengths.tolist(), strict=True):
            if length:
                perturbed_window = replace(window, theta=window.theta + step / length)
                change.add_(perturbed_window.evaluate_jet(x, t, input_jets, self.layout) - u, alpha=length)
        return u, changes

    def advance_state(self, window: Window, steps: Tensor) -> None:
        """Move to the window after `window`, whose parameters change by `steps`."""
        indices = torch.arange(len(self.x), device=self.x.device)
        state, changes = self.evaluate_jets(window, steps, indices, torch.full_like(self.x[:, 0], window.t1))
        state[1:2] = changes[:, 1:2] = 0  # a state has no time derivative
        self.state, self.state_changes = state, changes


def _compute_parameter_steps(
    model: Model, problems: Sequence[Problem], initial_changes: InitialChanges
) -> list[Tensor]:
    """Return for each window the steps [problems, parameters] that restore its residuals."""
    field_units = get_analysis(model.problem).scales.field_units
    margin = RELATIVE_REGULARIZATION_MARGIN * compute_reference_scale(model.windows[0], field_units)
    operators = [regularize_operator(problem, [margin * unit for unit in field_units]) for problem in problems]
    batches = list(_draw_batches(model, field_units, margin))
    points = [_list_points(batch) for batch in batches]
    x, indices = torch.cat([x for x, _ in points]).unique(dim=0, return_inverse=True)
    propagator = ChangePropagator(model, initial_changes, x, model.problem.equation.layout)
    all_steps = []
    for batch, (_, t), batch_indices in zip(batches, points, indices.split([len(t) for _, t in points]), strict=True):
        window = batch.window
        state_changes = propagator.evaluate_state_changes(window, batch_indices, t)
        residual_changes = _compute_residual_changes(batch, problems, operators, state_changes)
        _, jacobian = replace(batch).linearize(window.theta)  # on a copy, because a batch retains its Jacobian
        scales = initialization.compute_parameter_scales(window)
        all_steps.append(-levenberg_marquardt.build_pseudoinverse(jacobian, scales, DAMPING)(residual_changes.T).T)
        if batch is not batches[-1]:
            propagator.advance_state(window, all_steps[-1])
    return all_steps


def _draw_batches(model: Model, field_units: tuple[float, ...], margin: float) -> Iterator[CollocationBatch]:
    """Yield collocation points for each window of `model`."""
    first_window = model.windows[0]
    point_set = CollocationPointSet.from_model(
        model.truncate(0), field_units, first_window.encodings, 0, first_window.theta.device, is_coarse=True
    )
    for index, window in enumerate(model.windows):
        check_deadline()
        if index:
            point_set = point_set.advance_state(model.windows[index - 1])
        point_set = point_set.compute_window_inputs(window)
        generator = create_generator(0, index)
        candidates = point_set.sample_candidates(window, margin, generator)
        evaluation = candidates.evaluate(window)
        point_count = POINTS_PER_PARAMETER * len(window.theta)
        yield candidates.draw_batch(window, point_count, evaluation, evaluation.residual.abs(), generator)


def _list_points(batch: CollocationBatch) -> tuple[Tensor, Tensor]:
    """Return x and t of the points of `batch`, followed by those of the quadrature of its means."""
    if quadrature := batch.mean_quadrature:
        return torch.cat([batch.x, quadrature.x]), torch.cat([batch.t, quadrature.t])
    return batch.x, batch.t


def _compute_residual_changes(
    batch: CollocationBatch, problems: Sequence[Problem], operators: Sequence[Operator], state_changes: Tensor
) -> Tensor:
    """Return the changes [problems, points] of the weighted residuals of `batch`, at the trained parameters.

    Args:
        batch: The collocation points.
        problems: The perturbed problems.
        operators: Their regularized operators.
        state_changes: The changes [problems, channels, unknowns, points] of the initial state, on `_list_points`.
    """
    window, quadrature, layout = batch.window, batch.mean_quadrature, batch.problem.equation.layout
    u = window.evaluate_jet(batch.x, batch.t, batch.input_jets, layout)
    if quadrature:
        node_jets = window.evaluate_jet(quadrature.x, quadrature.t, quadrature.input_jets, layout)
        time_weights = quadrature.compute_interpolation_weights(batch.t)

    def compute_defects(problem: Problem, operator: Operator, changes: Tensor) -> Tensor:
        check_deadline()
        change, node_change = changes.tensor_split([len(batch.t)], -1)
        means = None
        if quadrature:
            variables = name_variables(batch.problem, quadrature.x, quadrature.t, node_jets + node_change)
            values = torch.stack([argument(variables).expand_as(quadrature.t) for argument in operator.means])
            means = values.unflatten(1, (-1, len(quadrature.weights))) @ quadrature.weights @ time_weights
        conditions = batch.problem.geometry.boundary_conditions, problem.geometry.boundary_conditions
        perturbed_conditions: dict[TermKind, TermKind] = dict(zip(*conditions, strict=True))
        kinds = tuple(perturbed_conditions.get(kind, kind) for kind in batch.kinds)
        state = batch.input_jets[:, : u.shape[1]] + change
        return replace(batch, operator=operator, kinds=kinds, input_jets=state).compute_defects(u + change, means)

    base_defects = compute_defects(batch.problem, batch.operator, torch.zeros_like(state_changes[0]))
    defects = torch.stack(list(map(compute_defects, problems, operators, state_changes, strict=True)))
    return (defects - base_defects) * batch.weights


def _evaluate_changes(
    model: Model, initial_changes: InitialChanges, steps: Sequence[Tensor], x: Tensor, t: Tensor
) -> Tensor:
    """Return the changes [problems, unknowns, rows] of the values at `x` [rows, dim] and `t` [rows]."""
    x, point_indices = x.unique(dim=0, return_inverse=True)
    propagator = ChangePropagator(model, initial_changes, x, JetLayout(model.problem.dim, 0))
    window_indices = torch.bucketize(t.contiguous(), t.new_tensor([window.t1 for window in model.windows[:-1]]))
    changes = t.new_empty(initial_changes.count, model.problem.operator.unknown_count, len(t))
    for index, (window, window_steps) in enumerate(zip(model.windows, steps, strict=True)):
        if (rows := window_indices == index).any():
            changes[..., rows] = propagator.evaluate_jets(window, window_steps, point_indices[rows], t[rows])[1][:, 0]
        if (window_indices > index).any():
            propagator.advance_state(window, window_steps)
    return changes
