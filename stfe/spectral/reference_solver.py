"""The reference solver: spectral elements in space and extrapolation in time, refined until two runs agree.

A run is one integration over the time interval, on a fixed mesh and with a fixed step tolerance. A verification run
repeats it with a higher polynomial degree and a smaller step tolerance; their difference estimates the error.
"""

import logging
import math
from weakref import WeakSet

import numpy as np
from tqdm import tqdm

from ..analysis.well_posedness import detect_ill_posedness
from ..pde.problem import Problem, require_problem, require_single_instance
from ..pde.validation import validate_positive_number
from ..util.arrays import Array
from ..util.deadline import DeadlineExceeded, limit_duration
from ..util.exceptions import FailureReason, NotConverged
from ..util.progress import create_progress_bar
from ..util.torch_state import use_default_torch_state
from .comparison import (
    FAILURE_TIME_TOLERANCE,
    ROUNDING_ERROR,
    compute_error_indicators,
    compute_weighted_indicators,
    estimate_error,
    have_same_failure,
)
from .diagnosis import describe_singular_data, has_reaction_instability
from .jumps import find_unaligned_jumps, sample_initial_state
from .mesh import Mesh
from .semidiscrete import resolve_diffusivity
from .trajectory import Reference, RunScales

MIN_TOL = 1e-12  # the smallest `tol` that double precision allows

# Meshes and memory.
DEGREE = 8
ELEMENT_COUNTS = (16, 4, 2)  # by dimension: on each axis of the initial mesh
MAX_NODE_COUNTS = (20_000, 600_000, 1_500_000)  # by dimension, before a verification run raises the degree
INITIAL_NODE_COUNT_DIVISOR = 8  # the initial mesh is refined up to the node limit divided by this
MAX_AXIS_NODE_COUNT = 2_000  # in 2D and 3D, where each axis needs a dense SVD: a longer axis is not refined
MAX_MEMORY_BYTES = 3e9  # for the states of all runs that exist at one time, and the work arrays of a step
WORK_ARRAY_COUNT = 50  # arrays of the size of a state that a step needs
INITIAL_MESH_TOLERANCE = 1e-3  # on the relative error indicator of the initial state
INDICATOR_TO_ERROR_RATIO = 10  # an indicator measures the last modes retained, which exceed the first ones truncated

# Step tolerances, which bound the relative local error of a time step.
INITIAL_STEP_TOLERANCE = 1e-4
MIN_STEP_TOLERANCE = 1e-14
TOL_TO_STEP_TOLERANCE_RATIO = 4  # before `tolerance_factor` is applied
INDICATOR_TO_STEP_TOLERANCE_RATIO = 300  # while the mesh is still being refined
MAX_STEP_TOLERANCE_EXCESS = 2  # a run is repeated if its step tolerance exceeds the required one by this factor
MIN_TIME_TOLERANCE_FACTOR = 0.02  # without amplification, the local errors then sum to less than tol
ACCUMULATION_STEP_COUNT = 8  # without a maximum principle, the error grows by a step tolerance in this many steps
MIN_ACCUMULATED_STEP_TOLERANCE = 1e-11  # that accumulation lowers the step tolerance no further than this

# Verification.
VERIFICATION_DEGREE_INCREMENT = 2
VERIFICATION_TOLERANCE_RATIO = 5  # of the step tolerances of a run and its verification run
SAFETY_FACTOR = 0.5  # on tol: for non-smooth data, the difference of two runs approximates the error but is no bound
MAX_P_REFINEMENT_EXCESS = 30  # of the estimate over its target, below which a higher degree is tried before bisection
MIN_P_REFINEMENT_GAIN = 3  # reduction of the estimate by the higher degree, without which it does not bound the error
MIN_TIGHTENING_FACTOR = 1e-3  # lower bound on the multiplier of `tolerance_factor` after a failed verification
MAX_TIGHTENING_FACTOR = 0.25  # upper bound on that multiplier
STAGNATION_TOLERANCE_FACTOR = 1e-2  # `tolerance_factor` below which stagnation ends the refinement
MIN_CONVERGENCE_GAIN = 1.5  # a smaller reduction of the estimate between two verifications is stagnation

# Runs that end before t_end.
MAX_UNCONFIRMED_FAILURES = 10
COARSE_MESH_INDICATOR = 1e-2  # relative error indicator above which the mesh is the likely cause of a failure

logger = logging.getLogger(__name__)


@use_default_torch_state
def reference(problem: Problem, tol: float = 1e-8, max_seconds: float = 1800) -> Reference:
    """Solve `problem` with a classical method, to obtain a reference solution.

    The solver uses adaptive spectral elements in space and the extrapolated linearly implicit Euler method in time. It
    uses no network, and runs on the CPU. The mesh and the time steps are refined until two runs of different degree and
    step tolerance agree within half of `tol`.

    Args:
        problem: The problem, which must not be parametric.
        tol: The tolerance on the relative rms error over space and time, as `stfe.error` measures it; at least 1e-12.
            It applies to each field. In 2D and 3D, the default can take many minutes for thin interfaces.
        max_seconds: The timeout in seconds.

    Returns:
        The reference solution. It is callable like the result of `solve`, and has `evaluate`, `integrate`, `to_xarray`
        and `error_estimate`. It has no `save`, but can be pickled.

    Raises:
        ValueError: If `problem` is invalid or parametric, or if `tol` or `max_seconds` is out of range.
        NotConverged: If `tol` is not met within `max_seconds` and the limits on nodes and memory; its `solution` is
            then the run with the smallest error estimate, or None. Also if the solution blows up, becomes non-finite
            or loses well-posedness before `t_end`; its `solution` is then the run up to that time.
        KeyboardInterrupt: On Ctrl-C. Its attribute `solution` is the run with the smallest error estimate, or None.
    """
    require_problem(problem)
    require_single_instance(problem)
    tol = validate_positive_number(tol, "tol")
    max_seconds = validate_positive_number(max_seconds, "max_seconds")
    if tol < MIN_TOL:
        raise ValueError(f"tol must be at least {MIN_TOL:g}, the limit in double precision; got tol={tol:g}.")
    with create_progress_bar("reference") as progress_bar, limit_duration(max_seconds):
        solver = ReferenceSolver(problem, tol, progress_bar)
        try:
            return solver.solve()
        except DeadlineExceeded:
            cause = (
                f"The reference solver exceeded max_seconds={max_seconds:g}, at t = {solver.t_reached:.3g} of a run."
            )
            remedy = "Increase max_seconds."
            if singular_data := describe_singular_data(problem):
                remedy = singular_data if solver.best_run else f"{singular_data} Or increase max_seconds."
            raise solver.build_error(cause, remedy, FailureReason.TIMEOUT, solver.t_reached) from None
        except KeyboardInterrupt as interrupt:
            interrupt.solution = solver.best_run  # type: ignore[attr-defined]
            raise


def build_initial_mesh(problem: Problem, tol: float) -> Mesh:
    """Return a mesh that resolves the initial state and the diffusivity."""
    max_node_count = MAX_NODE_COUNTS[problem.dim - 1]
    max_refined_node_count = max_node_count // INITIAL_NODE_COUNT_DIVISOR
    mesh = Mesh.from_problem(problem, DEGREE, ELEMENT_COUNTS[problem.dim - 1], max_node_count=max_node_count)
    mesh = resolve_diffusivity(problem, mesh, max_refined_node_count)
    tolerance = max(tol, INITIAL_MESH_TOLERANCE)

    def sample_normalized_fields(mesh: Mesh) -> Array:
        return np.stack([values / (mesh.compute_rms(values) or 1) for values in sample_initial_state(problem, mesh)])

    mesh, _ = mesh.refine_until_resolved(sample_normalized_fields, tolerance, max_refined_node_count)
    return mesh


class ReferenceSolver:
    """The refinement loop of one call of `reference`.

    Attributes:
        best_run: The verification run with the smallest estimated error, or None.
        scales: The scales of the latest run that reached `t_end`, or None.
        tolerance_factor: The factor on the mesh and step tolerances, which decreases with each failed verification.
        t_reached: The time that the current run has reached.
        failure_count: The number of runs that ended early without confirmation that the equation is the cause.
        live_runs: The runs that are still referenced, whose states count towards `MAX_MEMORY_BYTES`.
    """

    def __init__(self, problem: Problem, tol: float, progress_bar: tqdm) -> None:
        self.problem = problem
        self.tol = tol
        self.progress_bar = progress_bar
        self.best_run: Reference | None = None
        self.scales: RunScales | None = None
        self.tolerance_factor = 1.0
        self.t_reached = 0.0
        self.failure_count = 0
        self.live_runs: WeakSet[Reference] = WeakSet()

    def solve(self) -> Reference:
        """Refine until a run is within `tol`, and return it. Raise NotConverged if the error estimate stagnates."""
        run = self._compute_complete_run(build_initial_mesh(self.problem, self.tol), INITIAL_STEP_TOLERANCE)
        previous_estimate = math.inf
        target_error = SAFETY_FACTOR * self.tol
        is_smooth = not any(map(find_unaligned_jumps, self.problem.equation.initial_fields))
        while True:
            while settings := self._plan_next_run(run):
                del run  # its states count towards MAX_MEMORY_BYTES
                run = self._compute_complete_run(*settings)
            verification = self._compute_verification_run(run)
            if verification.failure:
                run = self._compute_complete_run(*self._handle_failure(verification))
                continue
            estimate = self._record_estimate(verification, run)
            latest_estimate = estimate
            # Where u is smooth, a higher degree is the cheapest way to reach the target.
            while is_smooth and target_error < latest_estimate < MAX_P_REFINEMENT_EXCESS * target_error:
                coarse, max_estimate = verification, latest_estimate / MIN_P_REFINEMENT_GAIN
                verification = self._compute_verification_run(coarse)
                if verification.failure:
                    break
                latest_estimate = self._record_estimate(verification, coarse, max_estimate)
                del coarse
                if not latest_estimate < max_estimate:
                    break
            del verification
            if self.best_run and self.best_run.error_estimate <= target_error:
                return self.best_run
            has_stagnated = estimate >= previous_estimate / MIN_CONVERGENCE_GAIN
            if self.tolerance_factor < STAGNATION_TOLERANCE_FACTOR and has_stagnated:
                summary = f"Successive runs of the reference solver do not agree within half of tol={self.tol:g}."
                raise self._build_stagnation_error(summary, run)
            previous_estimate = estimate
            self.tolerance_factor *= min(MAX_TIGHTENING_FACTOR, max(target_error / estimate, MIN_TIGHTENING_FACTOR))
            logger.debug("Tighten the tolerances: the estimate %.1e exceeds %.1e", estimate, target_error)

    def _plan_next_run(self, run: Reference) -> tuple[Mesh, float] | None:
        """Return the mesh and the step tolerance of the next run, or None if `run` is ready for verification."""
        mesh, indicator = self._refine_mesh(run, INDICATOR_TO_ERROR_RATIO * self.tolerance_factor * self.tol)
        time_factor = max(self.tolerance_factor, MIN_TIME_TOLERANCE_FACTOR / run.scales.amplification)
        step_tolerance = max(time_factor * self.tol / TOL_TO_STEP_TOLERANCE_RATIO, MIN_STEP_TOLERANCE)
        if not self.problem.operator.is_scalar:
            accumulated = self.tol / TOL_TO_STEP_TOLERANCE_RATIO * ACCUMULATION_STEP_COUNT / len(run.times)
            step_tolerance = min(step_tolerance, max(accumulated, MIN_ACCUMULATED_STEP_TOLERANCE))
        if mesh is not run.mesh:
            logger.debug("Refine the mesh: its relative error indicator is %.1e", indicator)
            # While the mesh changes, the temporal error need not be smaller than the spatial error.
            step_tolerance = max(indicator / INDICATOR_TO_STEP_TOLERANCE_RATIO, step_tolerance)
            return mesh, min(step_tolerance, INITIAL_STEP_TOLERANCE)
        if run.step_tolerance > MAX_STEP_TOLERANCE_EXCESS * step_tolerance:
            logger.debug("Repeat the run: tol=%g needs a step tolerance of %.1e", self.tol, step_tolerance)
            return mesh, step_tolerance
        return None

    def _refine_mesh(self, run: Reference, tolerance: float) -> tuple[Mesh, float]:
        """Return the mesh of `run`, refined to a relative `tolerance`, and the relative error indicator of `run`."""
        absolute_tolerances = np.maximum(tolerance * run.scales.error_scales, ROUNDING_ERROR * run.scales.max_rms)
        if self.tolerance_factor < 1 or self.failure_count:
            indicators = compute_weighted_indicators(run, absolute_tolerances)
        else:
            indicators = compute_error_indicators(run, absolute_tolerances)
        total_indicator = math.sqrt(sum(axis_indicators.sum() for axis_indicators in indicators))
        for axis_indicators, node_count in zip(indicators, run.mesh.shape, strict=True):
            if self.problem.dim > 1 and node_count > MAX_AXIS_NODE_COUNT:
                axis_indicators[:] = 0
        mesh = run.mesh.refine_elements(indicators, 1, MAX_NODE_COUNTS[self.problem.dim - 1])
        return mesh, total_indicator * float((absolute_tolerances / run.scales.error_scales).min())

    def _compute_run(self, mesh: Mesh, step_tolerance: float) -> Reference:
        """Return a run with these settings, which ends at `t_end` or at its `failure`."""
        run = Reference(self.problem, mesh, step_tolerance)
        self.live_runs.add(run)
        self.t_reached = 0.0
        run.integrate_in_time(self.scales, self._monitor_step)
        logger.info(
            "Reference run: %s nodes of degree %d, step tolerance %.1e, %d steps to t = %.4g",
            run.format_shape(),
            mesh.degree,
            step_tolerance,
            len(run.times) - 1,
            run.t_reached,
        )
        if not run.failure:
            self.scales = run.scales
        return run

    def _compute_verification_run(self, run: Reference) -> Reference:
        """Repeat `run` on the same elements, with a higher degree and a smaller step tolerance."""
        mesh = run.mesh.with_degree(run.mesh.degree + VERIFICATION_DEGREE_INCREMENT)
        return self._compute_run(mesh, run.step_tolerance / VERIFICATION_TOLERANCE_RATIO)

    def _compute_complete_run(self, mesh: Mesh, step_tolerance: float) -> Reference:
        """Return a run that reaches `t_end`, with these settings or finer ones."""
        while (run := self._compute_run(mesh, step_tolerance)).failure:
            mesh, step_tolerance = self._handle_failure(run)
        return run

    def _handle_failure(self, run: Reference) -> tuple[Mesh, float]:
        """Return the mesh and the step tolerance with which to retry the failed `run`.

        Raises:
            NotConverged: If the failure is a property of the equation, or after `MAX_UNCONFIRMED_FAILURES` failures.
        """
        failure = run.failure
        assert failure
        logger.debug("Check whether a finer run repeats this failure: %s", failure.message)
        # A failure that also occurs at the same time with u fixed at the initial state does not depend on the run.
        samples = self.problem.equation.initial_samples
        initial_state_failure = detect_ill_posedness(self.problem, samples | {"t": samples["t"] + failure.t})
        if initial_state_failure and initial_state_failure.reason == failure.reason:
            raise NotConverged(failure.message, failure.reason, failure.t, run)

        self.failure_count += 1
        step_tolerance = max(run.step_tolerance / VERIFICATION_TOLERANCE_RATIO, MIN_STEP_TOLERANCE)
        truncated_run = run.truncate((1 - FAILURE_TIME_TOLERANCE) * failure.t)
        mesh, indicator = self._refine_mesh(truncated_run, INDICATOR_TO_ERROR_RATIO * step_tolerance)
        is_mesh_too_coarse = indicator > COARSE_MESH_INDICATOR and mesh is not run.mesh
        if is_mesh_too_coarse and self.failure_count < MAX_UNCONFIRMED_FAILURES / 2:
            return mesh.with_degree(DEGREE), run.step_tolerance

        verification = self._compute_verification_run(run)
        repeated = verification.failure
        if repeated and repeated.reason != FailureReason.UNRESOLVED and have_same_failure(verification, run):
            raise NotConverged(repeated.message, repeated.reason, repeated.t, verification)
        if self.failure_count >= MAX_UNCONFIRMED_FAILURES:
            summary = f"The runs of the reference solver fail near t = {failure.t:.3g} because of numerical errors."
            raise self._build_stagnation_error(summary, truncated_run, failure.t)
        return mesh.with_degree(DEGREE), step_tolerance

    def _record_estimate(self, fine: Reference, coarse: Reference, max_estimate: float = math.inf) -> float:
        """Set and return `fine.error_estimate`. If it is the smallest and below `max_estimate`, update `best_run`."""
        fine.error_estimate = estimate_error(fine, coarse)
        logger.info("Reference verification: the estimated error is %.2e", fine.error_estimate)
        best_estimate = self.best_run.error_estimate if self.best_run else math.inf
        if fine.error_estimate < min(max_estimate, best_estimate):
            self.best_run = fine
        return fine.error_estimate

    def _monitor_step(self, run: Reference) -> None:
        """Update the progress bar after a time step, and raise NotConverged if `MAX_MEMORY_BYTES` is exceeded."""
        self.t_reached = run.t_reached
        self.progress_bar.set_postfix_str(f"{run.format_shape()} nodes", refresh=False)
        self.progress_bar.update(run.t_reached / self.problem.t_end - self.progress_bar.n)
        stored_bytes = sum(len(live_run.states) * live_run.states[0].nbytes for live_run in self.live_runs)
        if stored_bytes + WORK_ARRAY_COUNT * run.states[0].nbytes > MAX_MEMORY_BYTES:
            cause = (
                f"The reference solver needs more than {MAX_MEMORY_BYTES / 1e9:g} GB to store its time steps on "
                f"{run.format_shape()} nodes."
            )
            raise self.build_error(cause, "Increase tol, or reduce t_end.", FailureReason.UNRESOLVED, run.t_reached)

    def _build_stagnation_error(self, summary: str, run: Reference, t: float | None = None) -> NotConverged:
        """Return the exception for a sequence of runs that does not converge, diagnosed from the latest `run`."""
        if has_reaction_instability(run):
            cause = f"{summary} The solution stays near an unstable state, which amplifies numerical errors."
            remedy = "Reduce t_end, or choose an initial condition further from that state."
            return self.build_error(cause, remedy, FailureReason.AMPLIFICATION, t)
        remedy = describe_singular_data(self.problem) or (
            f"The solution needs more than {run.format_shape()} nodes, or more than double precision. "
            "Widen its narrowest features."
        )
        return self.build_error(summary, remedy, FailureReason.UNRESOLVED, t)

    def build_error(self, cause: str, remedy: str, reason: FailureReason, t: float | None) -> NotConverged:
        """Return a `NotConverged` whose `solution` is `best_run`, and whose message states its error estimate."""
        if self.best_run:
            estimate = self.best_run.error_estimate
            remedy += f" Or use the most accurate run, in `.solution`, whose estimated error is {estimate:.1e}."
        return NotConverged(f"{cause} {remedy}", reason, t, self.best_run)
