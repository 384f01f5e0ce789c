"""Sensitivities of a trained model to the problem's constants, from one linear system per window, without training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor

from ..adaptive import initialization, levenberg_marquardt
from ..adaptive.collocation import compute_reference_scale
from ..adaptive.interface_term import build_interface_terms
from ..adaptive.levenberg_marquardt import LeastSquares, StackedResiduals
from ..adaptive.point_set import CollocationPointSet
from ..analysis.problem_analysis import get_analysis
from ..lifting.auxiliary import add_auxiliary_liftings
from ..lifting.projection import build_heat_series
from ..pde.problem import Problem
from ..pinn.extensions.linearized_network import LinearizedNetwork
from ..pinn.model import Model
from ..pinn.window import Window
from ..solution import Solution
from ..symbolic.jets import JetLayout
from ..util.deadline import check_deadline
from ..util.run_config import create_generator

POINTS_PER_PARAMETER = 3  # interior collocation points per network parameter
DAMPING = 1e-8  # of the pseudoinverse of the Jacobian
CHORD_ITERATION_COUNT = 2
# Relative to a field's scale. The truncation errors are small, so that the series depend smoothly on the constants.
LIFTING_TRUNCATION_ERROR = 1e-6
SMOOTHING_TRUNCATION_ERROR = 1e-8
RELATIVE_REGULARIZATION_MARGIN = 1e-4


@dataclass(frozen=True, eq=False)
class UnperturbedInputs:
    """An `InputFeature`: the inputs of a trained window other than x and t, independent of any perturbation.

    Attributes:
        model: The trained windows before `window`.
        window: The trained window.
    """

    model: Model
    window: Window
    vanishing_count: ClassVar[int] = 0

    @property
    def count(self) -> int:
        """The number of inputs."""
        return self.window.network.input_count - self.window.network.spatial_input_count - 1

    def evaluate_jets(self, problem: Problem, x: Tensor, t: Tensor, state: Tensor, layout: JetLayout) -> Tensor:
        """Return the jets [channels, count, points]. The perturbed `problem` and `state` are ignored."""
        trained_state = self.model.compute_final_state(x, layout)
        input_jets = self.model.compute_input_jets(self.window, x, t, trained_state, layout)
        return self.window.assemble_inputs(x, t, input_jets, layout)[:, -self.count :]


def compute_perturbed_solutions(solution: Solution, problems: Sequence[Problem]) -> list[Solution]:
    """Return the results of `compute_perturbed_models` for `solution.model`, as solutions that can be evaluated."""
    return [
        Solution(model, solution.settings, solution.device)
        for model in compute_perturbed_models(solution.model, problems)
    ]


def compute_perturbed_models(model: Model, problems: Sequence[Problem]) -> list[Model]:
    """Return one model for each of `problems`, all with the same residuals as `model`.

    Their errors are then nearly equal too, and cancel in finite differences.

    Args:
        model: A trained model.
        problems: `model.problem`, followed by problems whose constants differ slightly from it.
    """
    first_window = model.windows[0]
    device, encodings = first_window.theta.device, first_window.encodings
    field_units = get_analysis(model.problem).scales.field_units
    scale = compute_reference_scale(first_window, field_units)
    point_sets = []
    for problem in problems:
        check_deadline()
        field_liftings = {
            field: build_heat_series(problem, LIFTING_TRUNCATION_ERROR * first_window.scales[field], device, field)
            for field in range(problem.operator.field_count)
            if field in model.liftings
        }
        empty_model = Model(problem, add_auxiliary_liftings(problem, field_liftings))
        point_sets.append(
            CollocationPointSet.from_model(empty_model, field_units, encodings, 0, device, is_coarse=True)
        )
    for window_index, trained_window in enumerate(model.windows):
        # An initial penalty needs the inputs at t = 0, where `Model` does not evaluate an input feature.
        if not (model.problem.operator.is_scalar or trained_window.has_initial_loss):
            trained_window = _limit_error_growth(model.truncate(window_index), trained_window)
        prepared = []
        for point_set in point_sets:
            check_deadline()
            prepared.append(point_set.prepare_perturbed_window(trained_window, SMOOTHING_TRUNCATION_ERROR * scale))
        _, base_window = prepared[0]
        parameter_count = len(trained_window.theta)
        batches = _draw_matching_batches(prepared, POINTS_PER_PARAMETER * parameter_count, scale, window_index)
        thetas = _match_residuals(batches, base_window, trained_window.theta)
        point_sets = [
            point_set.advance_state(replace(window, theta=theta))
            for (point_set, window), theta in zip(prepared, thetas, strict=True)
        ]
    return [point_set.model for point_set in point_sets]


def _limit_error_growth(earlier_model: Model, window: Window) -> Window:
    """Return a window for the same function as `window`, which follows `earlier_model`, to be perturbed in its place.

    Without a maximum principle, short waves in the error of a perturbed state may persist, and a network that had
    them as inputs would amplify them in each window. The perturbed state therefore enters only the ansatz. The network
    is linearized, because the parameter changes that cancel such waves are large.
    """
    features = (UnperturbedInputs(earlier_model, window),), *(() for _ in window.input_features[1:])
    network = window.network
    if not isinstance(network, LinearizedNetwork):
        network = LinearizedNetwork.from_network(network, window.theta)
    return replace(window, network=network, input_features=features, uses_initial_feature=False)


def _draw_matching_batches(
    prepared: Sequence[tuple[CollocationPointSet, Window]], point_count: int, scale: float, window_index: int
) -> list[LeastSquares]:
    """Draw one batch for each problem's point set and window, all at the same collocation points.

    The points coincide because every draw uses the same random numbers, and the importance of the first problem.
    """
    base_point_set, base_window = prepared[0]
    batches: list[LeastSquares] = []
    for point_set, window in prepared:
        check_deadline()
        generator = create_generator(0, window_index)
        matching_point_set = replace(point_set, importance_jet=base_point_set.importance_jet)
        candidates = matching_point_set.sample_candidates(window, RELATIVE_REGULARIZATION_MARGIN * scale, generator)
        if not batches:
            base_evaluation = candidates.evaluate(base_window)
        batch = candidates.draw_batch(window, point_count, base_evaluation, base_evaluation.residual.abs(), generator)
        interface_terms = build_interface_terms(point_set, window)
        batches.append(StackedResiduals([batch, *interface_terms]) if interface_terms else batch)
    return batches


def _match_residuals(batches: Sequence[LeastSquares], base_window: Window, base_theta: Tensor) -> list[Tensor]:
    """Return for each batch the network parameters that reproduce the residual of the first batch at `base_theta`.

    They are found by the chord method, with the Jacobian of the first batch.
    """
    base_residual, jacobian = batches[0].linearize(base_theta)
    parameter_scales = initialization.compute_parameter_scales(base_window)
    apply_pseudoinverse = levenberg_marquardt.build_pseudoinverse(jacobian, parameter_scales, DAMPING)
    thetas = [base_theta]
    for batch in batches[1:]:
        theta = base_theta
        for _ in range(CHORD_ITERATION_COUNT):
            residual_change = batch.compute_residual(theta) - base_residual
            theta = theta - apply_pseudoinverse(residual_change[:, None])[:, 0]
        thetas.append(theta)
    return thetas
