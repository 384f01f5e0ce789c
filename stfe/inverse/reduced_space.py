"""Reduced-space estimation of constants and functions, for a known initial condition.

A trust-region Gauss–Newton method varies the unknowns alone, and solves the PDE at each iterate. The tolerance of
those solves decreases as the iteration converges.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ..pde.problem import Problem
from ..solution import Solution
from ..util.arrays import Array, compute_rms
from ..util.deadline import DeadlineExceeded, check_deadline
from ..util.exceptions import FailureReason, NotConverged
from .dependencies import find_dependencies
from .first_frame import FirstFrame
from .iterate import BestSolutionTracker, Evaluation, InitialErrors, Iterate
from .linearization import LinearizedFit
from .observations import Observations
from .sensitivity import compute_perturbed_solutions
from .smoothing import FunctionSmoother
from .tangent import can_compute_changes, compute_changes
from .unknowns import Unknowns

MAX_ITERATION_COUNT = 40

# Tolerances of the solves:
INITIAL_TOL = 1e-2
MAX_TOL_REDUCTION = 100  # factor per iteration
MAX_TOL_RATIO = 1.5  # convergence is tested only at iterates whose tol is within this factor of the required tol
LINEARIZATION_ERROR_FACTOR = 0.3  # times the step length: the relative error of a step's predicted residual change
MIN_LINEARIZATION_STEP = 0.02  # lower bound on the step length in that estimate
JACOBIAN_REUSE_TOL = 3e-3  # the largest tol, relative to the observations, whose Jacobian later iterates may reuse

# The earliest observations are fitted first if each field has enough of them, and if that shortens the solves enough.
EARLY_QUANTILE = 0.25
MIN_EARLY_OBSERVATIONS_PER_UNKNOWN = 10
MAX_EARLY_TIME_FRACTION = 0.6  # of t_end

# Step lengths, in the maximum norm and relative to `Unknowns.compute_scales`:
INITIAL_TRUST_RADIUS = 1.0
TRUST_RADIUS_INCREASE_FACTOR, TRUST_RADIUS_DECREASE_FACTOR = 1.5, 3  # applied to the length of the last step
FINITE_DIFFERENCE_STEP = 2e-5
KNOT_INCREMENT_FRACTION = 0.01  # of that step: a knot changes the derivatives of its function far more than its value
MIN_INCREMENT_FRACTION = 1e-3  # of that step, for a constant that is far below its scale
MIN_COARSE_STEP = 0.15  # a coarse descent ends at a shorter step
MIN_COARSE_TRUST_RADIUS = 0.1  # or at a smaller trust radius
SHORT_STEP = 0.05  # if a solve fails after a shorter step, the cause may be its tighter tol
MAX_INITIAL_ERROR_DISTANCE = 0.1  # from the iterate at which the noise of a first frame was last propagated

# Step lengths, in standard errors:
STEP_TOLERANCE = 0.3  # for convergence. It increases by this amount with each iterate that does not meet it
MAX_STEP_TOLERANCE = 3.0

NEGLIGIBLE_FRACTION = 0.01  # of a constant, or of the Gauss–Newton step

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DescentResult:
    """The result of a descent from one starting point.

    Attributes:
        iterate: The last accepted iterate.
        failure: If the descent has not converged, the exception to raise unless another descent gives a better result.
    """

    iterate: Iterate
    failure: NotConverged | None = None


@dataclass(frozen=True)
class ReducedSpaceOptimizer:
    """A Gauss–Newton minimizer of the residual at the observations over the unknowns.

    Attributes:
        min_tol: The tightest tolerance of a solve.
        solve: Solves a problem to a tolerance.
        tracker: Receives every accepted iterate.
        first_frame: The noisy initial condition, if there is one.
    """

    observations: Observations
    unknowns: Unknowns
    min_tol: float
    solve: Callable[[Problem, float], Solution]
    tracker: BestSolutionTracker
    first_frame: FirstFrame | None = None

    def descend_from_initial_guess(self) -> DescentResult:
        """Find a local minimum. The earliest observations are fitted first: that is cheaper, and has fewer minima.

        Raises:
            NotConverged: If the solve or the linearization fails at the initial guess.
        """
        unknowns = self.unknowns
        initial_problem = unknowns.initial_problem
        tol = max(INITIAL_TOL, self.min_tol)
        early_t_end = float(np.quantile(self.observations.coordinates["t"], EARLY_QUANTILE, method="higher"))
        early_observations = self.observations.select_until(early_t_end)
        min_count = MIN_EARLY_OBSERVATIONS_PER_UNKNOWN * sum(unknowns.sizes)
        has_enough_observations = early_observations.counts.min() >= min_count
        if 0 < early_t_end < MAX_EARLY_TIME_FRACTION * initial_problem.t_end and has_enough_observations:
            early_optimizer = replace(self, observations=early_observations, first_frame=None)
            early_iterate = early_optimizer._create_initial_iterate(replace(initial_problem, t_end=early_t_end), tol)
            early_iterate = early_optimizer.descend_from(early_iterate, is_coarse=True).iterate
            step = self._compute_step(early_iterate, INITIAL_TRUST_RADIUS)
            values = unknowns.get_values(early_iterate.solution.problem) + step * early_iterate.scales
            if iterate := self.try_create_iterate(unknowns.build_problem(initial_problem, values), tol):
                return self.descend_from(iterate)
        return self.descend_from(self._create_initial_iterate(initial_problem, tol))

    def descend_from(self, iterate: Iterate, is_coarse: bool = False) -> DescentResult:
        """Take Gauss–Newton steps from `iterate` to a local minimum.

        Args:
            iterate: The starting point.
            is_coarse: If true, keep the tolerance of `iterate`, and stop once the step or the trust radius is small.
        """
        tol = iterate.solution.settings["tol"]
        min_tol = tol if is_coarse else self.min_tol
        trust_radius = INITIAL_TRUST_RADIUS
        accurate_count = 0  # iterations at the required tol
        near_minimum_count = 0  # those of them within MAX_STEP_TOLERANCE of the minimum
        self.tracker.record_iterate(iterate)
        for _ in range(MAX_ITERATION_COUNT):
            evaluation, linearization = iterate.evaluation, iterate.linearization
            _log_iterate(iterate, self.unknowns)
            problem = iterate.solution.problem
            iterate_tol = iterate.solution.settings["tol"]
            if is_coarse:
                unconstrained_length = np.abs(_compute_regularized_step(iterate)).max()
                if unconstrained_length < MIN_COARSE_STEP or trust_radius < MIN_COARSE_TRUST_RADIUS:
                    return DescentResult(iterate)

            # The effect of the solver's error should stay below half a standard error.
            error_norms_per_tol = evaluation.error_scales * np.sqrt(self.observations.counts)
            required_tol = min(max(float(np.min(iterate.noises / error_norms_per_tol)) / 2, min_tol), tol)
            step = self._compute_step(iterate, trust_radius)
            step_length = float(np.abs(step).max())
            step_change = linearization.compute_residual_change(step)
            full_step_change = linearization.compute_residual_change(linearization.compute_step())

            if iterate_tol <= MAX_TOL_RATIO * required_tol:
                total_std = float(np.max(iterate.weights * evaluation.compute_total_stds(iterate.noises)))
                is_near_minimum = full_step_change <= MAX_STEP_TOLERANCE * total_std
                accurate_count += 1
                if is_near_minimum:
                    near_minimum_count += 1
                    step_tolerance = STEP_TOLERANCE * max(min(accurate_count, 3), near_minimum_count)
                    if full_step_change <= max(step_tolerance * total_std, iterate.solver_error_norm):
                        return DescentResult(iterate)
                if step_length < NEGLIGIBLE_FRACTION and step_change < NEGLIGIBLE_FRACTION * full_step_change:
                    return DescentResult(iterate, None if is_near_minimum else self._build_stagnation_error(iterate))

            # The next solve need not be more accurate than the linearization that predicts it.
            linearization_error = LINEARIZATION_ERROR_FACTOR * step_change * max(step_length, MIN_LINEARIZATION_STEP)
            error_norm_per_tol = iterate.compute_weighted_norm(error_norms_per_tol)
            tol = min(max(linearization_error / error_norm_per_tol, required_tol, tol / MAX_TOL_REDUCTION), tol)
            trial = self.try_evaluate(self.unknowns.apply_step(problem, step), tol)
            next_iterate = (
                self._try_linearize(trial, iterate) if trial and _is_acceptable(trial, iterate, step) else None
            )
            if next_iterate:
                iterate = next_iterate
                trust_radius = max(trust_radius, TRUST_RADIUS_INCREASE_FACTOR * step_length)
            else:
                trust_radius = step_length / TRUST_RADIUS_DECREASE_FACTOR
            if trial is None and step_length < SHORT_STEP and tol < iterate_tol:
                try:  # determine whether the step or the tighter tol made the solve fail
                    iterate = self._linearize(self._evaluate(problem, tol))
                except NotConverged as failure:
                    return DescentResult(iterate, self._build_tolerance_error(iterate, tol, failure))
            self.tracker.record_iterate(iterate)
        message = (
            f"The fit has not converged in {MAX_ITERATION_COUNT} iterations. The best estimates are "
            f"{self.unknowns.format_values(iterate.solution.problem)}. Use them as the initial guess, or fit fewer "
            "unknowns."
        )
        return DescentResult(iterate, NotConverged(message, FailureReason.STAGNATION, None, iterate.solution))

    def try_evaluate(self, problem: Problem | None, tol: float) -> Evaluation | None:
        """Solve `problem` and compare it with the observations. Return None if it is None, or if the solve fails.

        The optimizer chose these constants, so a failure implies nothing about the user's problem.
        """
        try:
            return self._evaluate(problem, tol) if problem else None
        except ValueError, NotConverged:
            return None

    def try_create_iterate(self, problem: Problem | None, tol: float) -> Iterate | None:
        """Solve and linearize `problem`. Return None if it is None, or if either step fails."""
        evaluation = self.try_evaluate(problem, tol)
        return self._try_linearize(evaluation) if evaluation else None

    def _create_initial_iterate(self, problem: Problem, tol: float) -> Iterate:
        """Solve and linearize at the user's initial guess, and report a failure as one of that guess."""
        try:
            return self._linearize(self._evaluate(problem, tol))
        except NotConverged as failure:
            message = f"The fit cannot start from the initial guess {self.unknowns.format_values(problem)}. {failure}"
            raise NotConverged(message, failure.reason, failure.t, self.tracker.solution or failure.solution) from None

    def _evaluate(self, problem: Problem, tol: float) -> Evaluation:
        check_deadline()
        try:
            solution = self.solve(problem, tol)
        except NotConverged as failure:
            if failure.reason is FailureReason.TIMEOUT:
                raise DeadlineExceeded from None
            raise
        return Evaluation.from_solution(solution, self.observations)

    def _try_linearize(self, evaluation: Evaluation, previous: Iterate | None = None) -> Iterate | None:
        try:
            return self._linearize(evaluation, previous)
        except NotConverged:
            return None

    def _linearize(self, evaluation: Evaluation, previous: Iterate | None = None) -> Iterate:
        """Return the iterate of `evaluation`, with the rescaled Jacobian of `previous` if that can be reused."""
        solution, unknowns = evaluation.solution, self.unknowns
        scales = unknowns.compute_scales(solution.problem)
        try:
            if previous and self._can_reuse_jacobian(previous, solution.problem):
                jacobian = previous.jacobian * scales / previous.scales
            else:
                jacobian = np.asarray_chkfinite(self._compute_jacobian(solution))
            evaluation = replace(evaluation, initial_errors=self._get_initial_errors(solution, previous))
        except ValueError:
            message = "The derivatives of the solution are not finite at these values. Use another initial guess."
            raise NotConverged(message, FailureReason.NON_FINITE, None, solution) from None
        if not unknowns.grids:
            return Iterate.from_jacobian(evaluation, jacobian, scales, lambda *rows: LinearizedFit(*rows[:2]))
        t_end = self.observations.t_end
        is_reached = {name: grid.find_reached_knots(solution, t_end) for name, grid in unknowns.grids.items()}
        smoother = FunctionSmoother(unknowns, solution.problem, is_reached)
        return Iterate.from_jacobian(evaluation, jacobian, scales, smoother.build_linearization)

    def _get_initial_errors(self, solution: Solution, previous: Iterate | None) -> InitialErrors | None:
        """Return the errors from the noise of the first frame: those of `previous`, if they were computed nearby."""
        if not self.first_frame:
            return None
        unknowns, problem = self.unknowns, solution.problem
        if previous and (errors := previous.evaluation.initial_errors):
            distances = np.abs(unknowns.get_values(problem) - unknowns.get_values(errors.problem))
            if np.all(distances < MAX_INITIAL_ERROR_DISTANCE * unknowns.compute_scales(problem)):
                return errors
        return self.first_frame.propagate_noise(solution, self.observations)

    def _can_reuse_jacobian(self, previous: Iterate, problem: Problem) -> bool:
        """Return whether `previous` was solved accurately, at nearly the same values as those of `problem`."""
        unknowns, previous_problem = self.unknowns, previous.solution.problem
        distances = np.abs(unknowns.get_values(problem) - unknowns.get_values(previous_problem))
        absolute_tols = previous.solution.settings["tol"] * previous.evaluation.error_scales
        is_accurate = np.all(absolute_tols < JACOBIAN_REUSE_TOL * self.observations.error_scales)
        is_near = np.all(distances <= NEGLIGIBLE_FRACTION * unknowns.compute_magnitudes(previous_problem))
        return bool(is_accurate and is_near)

    def _compute_jacobian(self, solution: Solution) -> Array:
        """Return the Jacobian [observation_count, parameter_count] in the scaled parameters, by one-sided differences.

        Few constants each get a perturbed model, whose inputs follow a moving front. The many knots of a function share
        the trained inputs, and so do the constants that are fitted with them: a dependency between them is then exact.
        """
        unknowns, observations, problem = self.unknowns, self.observations, solution.problem
        problems, increments = self._perturb_problem(solution)
        if unknowns.grids and can_compute_changes(solution):
            columns = compute_changes(solution, problems, observations.coordinates)
            changes = observations.gather({name: values.T for name, values in columns.items()})
        else:
            base, *perturbed = map(observations.evaluate, compute_perturbed_solutions(solution, [problem, *problems]))
            changes = (np.array(perturbed) - base).T
        # The fields share a network, so one that is independent of an unknown has a small spurious sensitivity to it.
        dependencies = find_dependencies(problem, unknowns.names)
        is_dependent = np.array([dependencies[name].repeat(unknowns.sizes) for name in observations.values])
        return changes / increments * is_dependent.repeat(observations.counts, axis=0)

    def _perturb_problem(self, solution: Solution) -> tuple[list[Problem], Array]:
        """Return the problem of `solution` with each parameter in turn incremented, and the scaled increments."""
        unknowns, problem = self.unknowns, solution.problem
        # A constant that has fallen far below its initial guess, and thus below its scale, needs a smaller increment.
        relative_magnitudes = unknowns.compute_magnitudes(problem) / unknowns.compute_scales(problem)
        increments = FINITE_DIFFERENCE_STEP * np.clip(100 * relative_magnitudes, MIN_INCREMENT_FRACTION, 1)
        increments[unknowns.constant_count :] *= KNOT_INCREMENT_FRACTION
        problems = []
        for index, name in enumerate(np.repeat(unknowns.names, unknowns.sizes)):
            step = increments * (np.arange(len(increments)) == index)
            perturbed_problem = unknowns.apply_step(problem, step)
            if perturbed_problem is None:  # use a backward difference
                increments[index] *= -1
                perturbed_problem = unknowns.apply_step(problem, -step)
            if perturbed_problem is None:
                raise ValueError(f"The problem is invalid for both larger and smaller {name}.")
            if perturbed_problem.operator.unknown_count != problem.operator.unknown_count:
                message = (
                    f"A term of the fourth order vanishes at this value of {name}, so the solution has no derivative "
                    "with respect to it. Use another initial guess."
                )
                raise NotConverged(message, FailureReason.NON_FINITE, None, solution)
            problems.append(perturbed_problem)
        return problems, increments

    def _compute_step(self, iterate: Iterate, trust_radius: float) -> Array:
        """Return a step within `trust_radius` that keeps the problem valid.

        As in an active-set method, a constant that would make the problem invalid is fixed at a shorter step, and the
        least-squares problem is solved again for the others.
        """
        unknowns, problem, linearization = self.unknowns, iterate.solution.problem, iterate.linearization
        step = _limit_step_length(_compute_regularized_step(iterate), trust_radius)
        if np.array_equal(unknowns.shorten_step(problem, step), step):
            return step
        valid_step = np.array([unknowns.shorten_step(problem, axis_step).sum() for axis_step in np.diag(step)])
        is_free = valid_step == step
        if is_free.any():
            free_step = linearization.fix_parameters(~is_free, valid_step).compute_step(iterate.solver_error_norm / 2)
            valid_step[is_free] = _limit_step_length(free_step, trust_radius)
        return unknowns.shorten_step(problem, valid_step)

    def _build_stagnation_error(self, iterate: Iterate) -> NotConverged:
        message = (
            f"The fit has stagnated at {self.unknowns.format_values(iterate.solution.problem)}, which is not a "
            "least-squares minimum: the Gauss–Newton steps increase the residual, or reach constants at which the "
            "problem is invalid or cannot be solved. Use another initial guess, or remove from unknown a constant that "
            "is at the limit of its valid range."
        )
        return NotConverged(message, FailureReason.STAGNATION, None, iterate.solution)

    def _build_tolerance_error(self, iterate: Iterate, tol: float, failure: NotConverged) -> NotConverged:
        solution = iterate.solution
        message = (
            f"At {self.unknowns.format_values(solution.problem)}, the samples require a solve with tol={tol:.1e}, "
            f"which fails ({failure.reason}). Pass tol={solution.settings['tol']:.1e}, which was reached: "
            "the standard errors then include the solver's error."
        )
        error = NotConverged(message, failure.reason, failure.t, solution)
        error.__cause__ = failure
        return error


def _log_iterate(iterate: Iterate, unknowns: Unknowns) -> None:
    solution = iterate.solution
    logger.info(
        "Fit to t = %.4g with tol=%.1e: the rms residual is %.3e at %s",
        solution.t_reached,
        solution.settings["tol"],
        compute_rms(iterate.linearization.residual),
        unknowns.format_values(solution.problem),
    )


def _compute_regularized_step(iterate: Iterate) -> Array:
    """Return the Gauss–Newton step, damped along constants whose effect is below the solver's error."""
    return iterate.linearization.compute_step(iterate.solver_error_norm / 2)


def _limit_step_length(step: Array, trust_radius: float) -> Array:
    """Scale `step` down, if necessary, to a maximum norm of `trust_radius`."""
    length = np.abs(step).max()
    return step if length <= trust_radius else step * (trust_radius / length)


def _is_acceptable(trial: Evaluation, current: Iterate, step: Array) -> bool:
    """Return whether `step` increases the penalized residual norm by less than twice the errors of the two solves.

    All norms have the weights of `current`.
    """
    margin = 2 * (current.solver_error_norm + current.compute_weighted_norm(trial.solver_error_norms))
    return current.compute_objective(trial, step) < current.compute_objective(current.evaluation, 0 * step) + margin
