"""The training of one window, in rounds of a few Levenberg–Marquardt steps on a new sample of collocation points."""

import math
from copy import copy
from dataclasses import replace

import torch
from torch import Tensor

from ..estimation.estimator import REGULARIZATION_MARGIN
from ..pinn.extensions.custom_residuals import CustomResidualTerm
from ..pinn.extensions.linearized_network import LinearizedNetwork
from ..pinn.network import Network
from ..pinn.window import Window
from ..recipes import Precise
from ..util.deadline import check_deadline
from . import initialization, levenberg_marquardt
from .collocation import (
    CollocationBatch,
    ResidualEvaluation,
    compute_curvature,
    compute_reference_scale,
    get_dimension_index,
)
from .interface_term import InterfaceTerm, build_interface_terms
from .point_set import CollocationPointSet

STEPS_PER_ROUND = 6
EARLY_STOP_RATIO = 0.75  # of the sample's residual norm to the target; the norm on all candidates is usually larger
RESIDUAL_NORM_FLOOR = 1e-200  # at exactly 0, a window that the error estimate rejects could not improve or stagnate
MAX_WARM_START_RESIDUAL_RATIO = 2.0  # to the residual norm at theta = 0
MAX_RESIDUAL_GROWTH = 3  # in one round; a round with more has overfitted its sample, and is reverted
CONVERGENCE_RATE_ROUND_COUNT = 4  # the convergence rate is measured over this many rounds

# Damping. A relative value is a multiple of the loss, so that it falls as training converges.
INITIAL_RELATIVE_DAMPING = 0.1
MIN_RELATIVE_DAMPING = 1e-3
REVERTED_RELATIVE_DAMPING = 10  # the minimum after a reverted round, to shorten the next steps
MAX_INITIAL_DAMPING = 1.0
MIN_DAMPING = 1e-30  # keeps the normal equations positive definite at zero loss
MAX_DAMPING = 1e6  # bounds the number of steps that recovery from rejected steps takes

# The training sample.
POINTS_PER_PARAMETER = (1.6, 2.4, 2.4)  # interior points before oversampling, by dimension
OVERFITTING_LOSS_RATIO = 2  # of the loss on all candidates to that on the sample
OVERSAMPLING_INCREASE_FACTOR = 1.3  # after a round with overfitting
OVERSAMPLING_DECREASE_FACTOR = 0.93  # after any other round, since the cost of a step grows with the sample
MAX_OVERSAMPLING_FACTOR = 3
PEAK_RESIDUAL_DECAY = 0.85  # at each evaluation, so that points which have converged lose their importance

# Training of the linearized network.
LINEARIZED_RELATIVE_DAMPINGS = (1e-5, 1e-8, 1e-10)  # of each step, relative to the loss before the first
LINEARIZED_OVERSAMPLING_FACTOR = 2.0  # steps with so little damping would overfit the usual sample
MIN_LINEARIZED_GAIN = 3.0  # a step that lowers the residual norm by less is the last
LINEARIZED_STOP_RATIO = 0.03  # to the target; overshooting it shows how early the next window can be linearized

# Resampling of the candidates.
RESAMPLING_ROUNDS = (2, 6, 14)  # at growing intervals, since u changes less as training converges
MIN_RESAMPLING_RESIDUAL_RATIO = 1.5  # to the target; closer to it, the window is about to be accepted
PRESELECTION_FACTOR = 4  # new candidates are selected from this many times as many points


class WindowTrainer:
    """Minimizes the weighted residuals of one window.

    Progress is measured on all candidate collocation points. Each round trains on a small importance sample of them.

    Attributes:
        point_set: The spatial points, prepared for the window.
        window: The window with its current parameters.
        candidates: The candidate collocation points.
        evaluation: The residuals of `window` on the candidates.
        residual_norm: The norm of those residuals and of the custom and interface terms.
        residual_history: `residual_norm` after construction, `resample` or `widen_network`, and after each later round.
        peak_residuals: A decaying maximum of each candidate's absolute residual, relative to `residual_norm`.
        oversampling_factor: Multiplies the size of the training sample, to counter overfitting.
        regularization_margin: The margin in u with which `rhs` is regularized.
        amplification: The factor by which later dynamics amplify the window's error.
        step_count: The number of optimizer steps so far.
        round_count: The number of rounds so far.
    """

    def __init__(
        self,
        point_set: CollocationPointSet,
        window: Window,
        recipe: Precise,
        target_error: float,
        generator: torch.Generator,
        amplification: float = 1,
    ) -> None:
        """Sample the candidates, and initialize `window.theta` if it is empty. `target_error` is in the units of u."""
        self.point_set = point_set
        self.recipe = recipe
        self.generator = generator
        self.regularization_margin = REGULARIZATION_MARGIN * target_error
        self.amplification = amplification
        self.step_count = 0
        self.round_count = 0
        self.oversampling_factor = 1.0
        self.candidates = self._sample_candidates(window)
        self.peak_residuals = point_set.x.new_zeros(())
        self.custom_terms: list[CustomResidualTerm] = []
        self.interface_terms: list[InterfaceTerm] = []
        if len(window.theta):
            self._set_window(window)
            self._reinitialize_if_worse_than_zero()
        else:
            window = replace(window, theta=torch.zeros(window.network.parameter_count).to(point_set.x))
            is_solved_by_zero = not (
                self.candidates.evaluate(window).defects.any() or point_set.model.problem.operator.fluxes
            )
            theta = self._initialize_parameters(window, window.network)
            if is_solved_by_zero:
                # Keep the exact solution. Only the output layer is zero, because later windows need the others.
                window.network.unpack_parameters(theta)[-1].mul_(0)
            self._set_window(replace(window, theta=theta))
        self._initial_window = self.window
        self._reset_damping()

    def _reset_damping(self) -> None:
        self.damping = min(MAX_INITIAL_DAMPING, INITIAL_RELATIVE_DAMPING * self.residual_norm**2 + MIN_DAMPING)

    def _set_window(self, window: Window, evaluation: ResidualEvaluation | None = None) -> None:
        """Make `window` current, update its residuals, and restart `residual_history`.

        `evaluation` is that of `window` on the candidates, if it is known.
        """
        self.window = window
        self.evaluation = evaluation or self.candidates.evaluate(window)
        if not (self.custom_terms and self.custom_terms[0].matches_window(window)):
            self.custom_terms = [
                CustomResidualTerm.from_window(self.point_set.model, window, residual, self.scale)
                for residual in self.recipe.residuals
            ]
        if not (self.interface_terms and self.interface_terms[0].matches_window(window)):
            self.interface_terms = build_interface_terms(self.point_set, window)
        residuals = self.evaluation.residual, *(term.compute_residual(window.theta) for term in self._fixed_terms)
        self.residual_norm = float(torch.cat(residuals).norm()) + RESIDUAL_NORM_FLOOR
        if not math.isfinite(self.residual_norm):
            for term in self.custom_terms:
                term.require_finite(window.theta)
        # A residual that has been large, also in a reverted round, tends to become large again.
        relative_residuals = self.evaluation.residual.abs().nan_to_num(0, 0, 0) / self.residual_norm
        self.peak_residuals = torch.maximum(PEAK_RESIDUAL_DECAY * self.peak_residuals, relative_residuals).nan_to_num(1)
        self.residual_history = [self.residual_norm]

    @property
    def _fixed_terms(self) -> list[levenberg_marquardt.LeastSquares]:
        """The loss terms whose points are not sampled."""
        return [*self.custom_terms, *self.interface_terms]

    @property
    def scale(self) -> float:
        """The scale that `residual_norm` is relative to, in the units of u."""
        return compute_reference_scale(self.window, self.point_set.field_units)

    @property
    def residual_rms(self) -> float:
        """The rms residual of the equations alone, in the units of u_t, with its stiffness and growth weights."""
        residual = self.evaluation.residual[: self.candidates.interior_count]
        return float(residual.norm()) * self.scale / self.window.length

    def train_round(self, max_step_count: int = STEPS_PER_ROUND, target_residual: float = 0.0) -> None:
        """Train on a new sample, for `max_step_count` steps or until its residual is well below `target_residual`."""
        previous_window, previous_evaluation, history = self.window, self.evaluation, self.residual_history
        theta = previous_window.theta
        least_squares = self._draw_training_problem()
        parameter_scales = initialization.compute_parameter_scales(previous_window)
        for _ in range(max_step_count):
            check_deadline()
            theta, loss, damping = levenberg_marquardt.take_step(least_squares, theta, parameter_scales, self.damping)
            self.damping = min(max(damping, MIN_RELATIVE_DAMPING * loss, MIN_DAMPING), MAX_DAMPING)
            self.step_count += 1
            if loss < (EARLY_STOP_RATIO * target_residual) ** 2:
                break
        self._set_window(replace(previous_window, theta=theta))

        # The negated comparisons also hold for a residual norm of NaN.
        is_overfitted = not self.residual_norm**2 < OVERFITTING_LOSS_RATIO * loss
        change = OVERSAMPLING_INCREASE_FACTOR if is_overfitted else OVERSAMPLING_DECREASE_FACTOR
        self.oversampling_factor = min(max(change * self.oversampling_factor, 1), MAX_OVERSAMPLING_FACTOR)
        if not self.residual_norm < MAX_RESIDUAL_GROWTH * history[-1]:
            self._set_window(previous_window, previous_evaluation)
            self.damping = max(self.damping, REVERTED_RELATIVE_DAMPING * self.residual_norm**2)

        self.round_count += 1
        if (
            self.round_count in RESAMPLING_ROUNDS
            and self.point_set.input_jets is not None
            and self.residual_norm > MIN_RESAMPLING_RESIDUAL_RATIO * target_residual
        ):
            previous_norm = self.residual_norm
            self._resample_candidates(self.window)
            # Rescale the history to the new candidates, so that resampling is not counted as stagnation.
            history = [norm * self.residual_norm / previous_norm for norm in history]
        self.residual_history = [*history, self.residual_norm]

    def train_linearized(self, target_residual: float) -> WindowTrainer:
        """Return a copy that has trained the network's linearization about the current parameters.

        The curvature of the network limits the length of an ordinary step, but not that of these steps. They reach the
        best approximation in the tangent space at once, but do not improve that space.
        """
        best = self
        network = LinearizedNetwork.from_network(self.window.network, self.window.theta)
        window = replace(self.window, network=network)
        parameter_scales = initialization.compute_parameter_scales(window)
        for relative_damping in LINEARIZED_RELATIVE_DAMPINGS:
            trainer = copy(best)
            trainer.oversampling_factor = max(self.oversampling_factor, LINEARIZED_OVERSAMPLING_FACTOR)
            trainer._set_window(window, best.evaluation)
            damping = relative_damping * self.residual_norm**2
            least_squares = trainer._draw_training_problem()
            theta, _, _ = levenberg_marquardt.take_step(least_squares, window.theta, parameter_scales, damping)
            window = replace(window, theta=theta)
            trainer._set_window(window)
            gain = best.residual_norm / trainer.residual_norm
            if gain > 1:
                best = trainer
            if not gain > MIN_LINEARIZED_GAIN or best.residual_norm < LINEARIZED_STOP_RATIO * target_residual:
                break
        return best

    def estimate_remaining_rounds(self, target_residual: float) -> float:
        """Return the number of rounds to `target_residual`, extrapolated at the recent rate of convergence.

        The estimate is reduced, down to 0, while the history is too short to measure that rate reliably.
        """
        if not math.isfinite(self.residual_norm):
            return math.inf
        history = self.residual_history
        recent_count = min(len(history) - 2, CONVERGENCE_RATE_ROUND_COUNT)
        if recent_count < 2:
            return 0.0
        rate = math.log(min(history[:-recent_count]) / min(history[-recent_count:])) / recent_count
        if rate > 0:
            return math.log(self.residual_norm / target_residual) / rate * recent_count / CONVERGENCE_RATE_ROUND_COUNT
        return math.inf if recent_count == CONVERGENCE_RATE_ROUND_COUNT else 0.0

    def widen_network(self, network: Network) -> None:
        """Continue with the larger `network`, whose new RBFs are concentrated where the residual is large."""
        theta = self._initialize_parameters(self.window, network, self.evaluation.residual**2)
        self._set_window(initialization.widen_network(self.window, network, theta))

    def resample(self, t1: float, amplification: float, restart: bool = False) -> None:
        """Set the window's end time to `t1` and its error amplification to `amplification`, and draw new candidates.

        With `restart`, the network and its parameters are reset to those before training.
        """
        self.amplification = amplification
        self._resample_candidates(initialization.rescale_window(self._initial_window if restart else self.window, t1))
        self._reinitialize_if_worse_than_zero()
        if restart:
            self._reset_damping()

    def _draw_training_problem(self) -> levenberg_marquardt.LeastSquares:
        """Return the residuals on an importance sample of the candidates, together with the fixed terms."""
        points_per_parameter = POINTS_PER_PARAMETER[get_dimension_index(self.point_set.model.problem)]
        interior_count = round(self.oversampling_factor * points_per_parameter * len(self.window.theta))
        batch = self.candidates.draw_batch(
            self.window, interior_count, self.evaluation, self.peak_residuals, self.generator
        )
        return levenberg_marquardt.StackedResiduals([batch, *self._fixed_terms]) if self._fixed_terms else batch

    def _sample_candidates(self, window: Window, count_factor: int = 1) -> CollocationBatch:
        candidates = self.point_set.sample_candidates(window, self.regularization_margin, self.generator, count_factor)
        return replace(candidates, amplification=self.amplification)

    def _resample_candidates(self, window: Window) -> None:
        """Select new candidates by the solution and the residual of `window`, and make `window` current.

        The initial state does not reveal a brief event within the window, such as the vanishing of a drop, so the
        first candidates may miss a large residual there.
        """
        self.peak_residuals = self.peak_residuals.new_zeros(())
        if self.point_set.input_jets is None:
            # In the first window, the lifting function on a preselection would cost more than training does.
            self.candidates = self._sample_candidates(window)
        else:
            preselection = self._sample_candidates(window, PRESELECTION_FACTOR)
            evaluation = preselection.evaluate(window)
            counts = [count // PRESELECTION_FACTOR for count in preselection.counts]
            self.candidates = preselection.subsample(counts, evaluation, evaluation.residual.abs(), self.generator)
        self._set_window(window)

    def _reinitialize_if_worse_than_zero(self) -> None:
        """Reinitialize `theta` if its residual norm exceeds `MAX_WARM_START_RESIDUAL_RATIO` times that at `theta = 0`.

        Such a warm start tends to end in a poor local minimum. Applies only if `hard_start` is true.
        """
        window = self.window
        if not window.hard_start:
            return
        zero_evaluation = self.candidates.evaluate(replace(window, theta=torch.zeros_like(window.theta)))
        interface_residuals = (term.compute_residual(torch.zeros_like(window.theta)) for term in self.interface_terms)
        zero_norm = float(torch.cat([zero_evaluation.residual, *interface_residuals]).norm())
        if not self.residual_norm <= MAX_WARM_START_RESIDUAL_RATIO * zero_norm + RESIDUAL_NORM_FLOOR:
            self._set_window(replace(window, theta=self._initialize_parameters(window, window.network)))

    def _initialize_parameters(self, window: Window, network: Network, importance: Tensor | None = None) -> Tensor:
        """Return random parameters for `network`, with RBF centres drawn from the interior candidates.

        The default `importance` [candidates] is the weighted curvature of the window's initial state.
        """
        candidates = self.candidates
        layout = candidates.problem.equation.layout
        interior = slice(candidates.interior_count)
        inputs = window.assemble_inputs(candidates.x, candidates.t, candidates.input_jets, layout)
        y = inputs[0, : network.spatial_input_count, interior]
        if importance is None:
            importance = compute_curvature(candidates.input_jets, window, layout) * candidates.weights**2
        return initialization.initialize_parameters(
            network, y, importance[interior], self.recipe.sharpness, self.generator
        )
