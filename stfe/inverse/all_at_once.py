"""All-at-once estimation of constants, for an unknown initial condition.

One network is trained on the observations and the PDE together, with the constants as further trainable parameters.
The weight of the PDE residual is small at first. It increases as far as it can without the network's own approximation
error biasing the fit to the observations.
"""

import copy
import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..adaptive import architecture, initialization, levenberg_marquardt
from ..adaptive.collocation import CollocationBatch, InitialTerm
from ..adaptive.point_set import CollocationPointSet
from ..pde.problem import Problem
from ..pinn.model import Model
from ..pinn.network import Network
from ..pinn.window import Window
from ..recipes import Precise
from ..solution import Solution
from ..tabulated.samples import Samples
from ..util.arrays import Array
from ..util.deadline import check_deadline
from ..util.devices import describe_hardware
from ..util.exceptions import FailureReason, NotConverged
from ..util.run_config import create_generator
from .discrepancy import Discrepancy
from .iterate import BestSolutionTracker, Evaluation, Iterate, Whitening
from .linearization import LinearizedFit
from .observations import Observations
from .restarts import WIDE_SCAN_FACTORS
from .unknowns import Unknowns

RECIPE = Precise()  # supplies the initial architecture
MAX_OBSERVATION_COUNT = 20_000
MAX_PARAMETER_COUNT = 1800  # the network is not widened beyond this
INITIAL_STATE_GRID_SIZES = (257, 65, 25)  # points per axis of the estimated initial condition, in 1D, 2D and 3D

# Levenberg–Marquardt training. The collocation points are resampled for each round.
STEPS_PER_ROUND = 6
MAX_ROUND_COUNT = 60
POINTS_PER_PARAMETER = 3  # interior collocation points per network parameter
INITIAL_DAMPING = 1e-2
MIN_RELATIVE_DAMPING = 1e-4  # relative to the loss
RELATIVE_REGULARIZATION_MARGIN = 1e-4  # of rhs, relative to the scale of u
FINITE_DIFFERENCE_STEP = 1e-6  # relative to the scale of a constant
FIXED_STEP_SCALE = 1e-20  # holds a constant fixed: its damping is inversely proportional to the square of this
STAGNATION_RATIO = 0.8  # training stagnates if three rounds do not reduce the loss to this fraction
MAX_FINAL_RESIDUAL = 1e-2  # at any tol, training continues above this relative residual, which could appear as misfit

# The weight of the PDE residual, relative to that of the observations:
INITIAL_PDE_WEIGHT = 0.03
MIN_FINAL_PDE_WEIGHT, MAX_PDE_WEIGHT = 1.0, 30.0
PDE_WEIGHT_INCREASE_FACTOR = 3  # per round

# The restart after a misfit:
SCREENING_ROUND_COUNT = 3
SCREENING_PDE_WEIGHT = 3e-3
MIN_RESTART_DISTANCE = 0.15  # relative: a starting point closer to the first result would converge to it again

# Standard errors:
MIN_NONZERO_Z_SCORE = 3.0  # a constant within this many standard errors of zero is indistinguishable from it
RANDOM_VECTOR_COUNT = 64  # of the stochastic trace estimate of the degrees of freedom
MIN_DEGREES_OF_FREEDOM = 2


@dataclass(frozen=True)
class AllAtOnceResidual:
    """The least-squares problem of the all-at-once fit: the weighted PDE residual, then the observation residual.

    Its parameters are the network's `theta`, followed by the unknown constants divided by `constant_scales`.

    Attributes:
        pde_batch: Collocation points of a parametric problem. The last columns of its `x` are the unknown constants,
            and are overwritten at each evaluation.
        observation_batch: One residual entry for each observation.
    """

    pde_batch: CollocationBatch
    observation_batch: CollocationBatch
    constant_scales: Tensor

    def compute_residual(self, parameters: Tensor) -> Tensor:
        """Return the residual vector at `parameters`."""
        return self._apply_constants(parameters).compute_residual(parameters[: -len(self.constant_scales)])

    def linearize(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Return the residual and its transposed Jacobian [parameter_count, residual_count].

        The derivatives with respect to the constants are central differences.
        """
        constant_count = len(self.constant_scales)
        residual, theta_jacobian = self._apply_constants(parameters).linearize(parameters[:-constant_count])
        perturbations = parameters.new_zeros(constant_count, len(parameters))
        perturbations[:, -constant_count:].fill_diagonal_(FINITE_DIFFERENCE_STEP)
        differences = [
            self.compute_residual(parameters + perturbation) - self.compute_residual(parameters - perturbation)
            for perturbation in perturbations
        ]
        return residual, torch.cat([theta_jacobian, torch.stack(differences) / (2 * FINITE_DIFFERENCE_STEP)])

    def _apply_constants(self, parameters: Tensor) -> levenberg_marquardt.StackedResiduals:
        """Write the constants of `parameters` to `pde_batch`, and return the least-squares problem in theta."""
        constant_count = len(self.constant_scales)
        self.pde_batch.x[:, -constant_count:] = parameters[-constant_count:] * self.constant_scales
        return levenberg_marquardt.StackedResiduals([self.pde_batch, self.observation_batch])


def fit_all_at_once(
    observations: Observations,
    unknowns: Unknowns,
    min_tol: float,
    seed: int,
    device: torch.device,
    tracker: BestSolutionTracker,
) -> Iterate:
    """Train from the initial guess and, if the result is a misfit, once more from another starting point.

    Raises:
        ValueError: If there are more than `MAX_OBSERVATION_COUNT` observations, or the equation is not supported.
        NotConverged: With the reason MISFIT if neither result explains the observations, or UNRESOLVED if they are too
            few to give standard errors.
    """
    _require_supported_equation(unknowns.initial_problem)
    if unknowns.grids:
        raise ValueError(
            "fit does not support initial=None with an unknown function, unless samples is an image sequence with a "
            "complete frame at t = 0. Add that frame, or specify the initial condition."
        )
    if len(observations) > MAX_OBSERVATION_COUNT:
        raise ValueError(
            f"With initial=None, samples may have at most {MAX_OBSERVATION_COUNT:,} rows; got {len(observations):,}. "
            "Pass a subset of them."
        )
    trainer = AllAtOnceTrainer(observations, unknowns, seed, device)
    evaluation = trainer.train_to_convergence(min_tol, tracker)
    if evaluation and not _measure_discrepancy(evaluation).is_misfit:
        return _profile_zero_constants(_build_iterate(trainer, evaluation), trainer, min_tol)

    restart_trainer = AllAtOnceTrainer(observations, unknowns, seed, device)
    restart_trainer.select_starting_point()
    if not np.allclose(restart_trainer.constant_values, trainer.constant_values, rtol=MIN_RESTART_DISTANCE, atol=0):
        restart_evaluation = restart_trainer.train_to_convergence(min_tol, tracker)
        if restart_evaluation and not _measure_discrepancy(restart_evaluation).is_misfit:
            iterate = _build_iterate(restart_trainer, restart_evaluation)
            return _profile_zero_constants(iterate, restart_trainer, min_tol)

    if evaluation is None:
        constants = dict(zip(unknowns.names, trainer.constant_values.tolist(), strict=True))
        cause = f"The problem is invalid with the estimated constants {constants} and the estimated initial condition"
    else:
        cause = f"At {unknowns.format_values(evaluation.solution.problem)}, {_measure_discrepancy(evaluation)}"
    message = (
        f"No constants that were tried explain the samples. {cause}. Check the equation and the boundary conditions. "
        "If they are correct, use a closer initial guess, or specify the initial condition: with initial=None, one "
        "network must resolve the whole solution."
    )
    raise NotConverged(message, FailureReason.MISFIT, None, evaluation.solution if evaluation else tracker.solution)


def _require_supported_equation(problem: Problem) -> None:
    """Raise ValueError unless `problem` has one unknown and no means.

    The scale of a further unknown does not follow from the observations. The constants are trained as parameter
    ranges, with which means cannot be computed.
    """
    operator = problem.operator
    features = {
        "several fields": operator.field_count > 1,
        "a fourth derivative": bool(operator.auxiliaries),
        "mean(...)": bool(operator.means),
        "a jump under a derivative": bool(operator.fluxes),
    }
    for feature, is_present in features.items():
        if is_present:
            raise ValueError(
                f"fit does not support initial=None for a problem with {feature}. Specify the initial condition, as "
                "stfe.Samples or as a formula with unknown constants."
            )


class AllAtOnceTrainer:
    """A trainer for the unknown constants and for one window over the whole time interval, without initial condition.

    Attributes:
        scaled_constants: The unknown constants divided by `constant_scales`.
        constant_step_scales: The parameter scales of `scaled_constants` in the Levenberg–Marquardt damping.
        least_squares: The least-squares problem of the last round.
        parameters: Its parameters after the last round.
    """

    def __init__(self, observations: Observations, unknowns: Unknowns, seed: int, device: torch.device) -> None:
        self.observations = observations
        self.unknowns = unknowns
        self.seed = seed
        self.generator = create_generator(seed)
        self.damping = INITIAL_DAMPING

        problem = unknowns.initial_problem
        values, scales = unknowns.get_values(problem), unknowns.compute_scales(problem)
        self.constant_scales = torch.as_tensor(scales, device=device)
        self.scaled_constants = torch.as_tensor(values / scales, device=device)
        self.constant_step_scales = torch.ones_like(self.scaled_constants)

        # Declaring the unknowns as narrow parameter ranges makes them columns of the collocation points.
        # The initial condition is a placeholder, and is never used.
        u_centre = float(np.ptp(observations.u) / 2 + observations.u.min())
        u_scale = float(np.ptp(observations.u)) / 2 or float(observations.error_scales[0])
        ranges = dict(zip(unknowns.names, zip(values, values + 1e-3 * scales, strict=True), strict=True))
        known_constants = {name: value for name, value in problem.constants.items() if name not in ranges}
        parametric_problem = replace(problem, initial=u_centre, constants=known_constants | ranges)

        encodings = architecture.choose_encodings(parametric_problem)
        spatial_input_count = sum(encoding.input_count for encoding in encodings)
        network = Network(
            spatial_input_count,
            spatial_input_count + 1,
            RECIPE.rbfs,
            architecture.RBF_OUTPUT_COUNT,
            RECIPE.width,
            RECIPE.depth,
        )
        window = Window(
            0.0,
            problem.t_end,
            encodings,
            network,
            torch.empty(0),
            centres=(u_centre,),
            scales=(u_scale,),
            uses_initial_feature=False,
        )
        point_set = CollocationPointSet.from_model(Model(parametric_problem), (1.0,), encodings, seed, device)
        point_set, window = point_set.prepare_window(window, 0, copy_count=0)
        candidates = point_set.sample_candidates(window, RELATIVE_REGULARIZATION_MARGIN * u_scale, self.generator)
        candidates = _remove_initial_points(candidates)
        layout = parametric_problem.equation.layout
        inputs = window.assemble_inputs(candidates.x, candidates.t, candidates.input_jets, layout)
        self.candidates = candidates
        self.spatial_inputs = inputs[0, :spatial_input_count]
        self.window = replace(window, theta=self._initialize_parameters(network))

    @property
    def constant_values(self) -> Array:
        """The current values of the unknown constants."""
        return (self.scaled_constants * self.constant_scales).cpu().numpy()

    def fix_constant(self, index: int) -> None:
        """Hold the constant at `index` at its initial guess, or at 1 if the guess is 0. Call this before training."""
        self.scaled_constants[index] = float(self.scaled_constants[index]) or 1.0
        self.constant_step_scales[index] = FIXED_STEP_SCALE

    def train_round(self, pde_weight: float) -> tuple[float, float]:
        """Resample the collocation points, and take `STEPS_PER_ROUND` Levenberg–Marquardt steps.

        Returns:
            The norm of the PDE residual before the round, and that of the observation residual after it.
        """
        window, candidates = self.window, self.candidates
        constant_count = len(self.constant_scales)
        candidates.x[:, -constant_count:] = self.scaled_constants * self.constant_scales
        evaluation = candidates.evaluate(window)
        point_count = POINTS_PER_PARAMETER * window.network.parameter_count
        pde_batch = candidates.draw_batch(window, point_count, evaluation, evaluation.residual.abs(), self.generator)
        pde_batch = replace(pde_batch, weights=pde_weight * pde_batch.weights)
        observation_batch = _build_observation_batch(self.observations, window, candidates)
        self.least_squares = AllAtOnceResidual(pde_batch, observation_batch, self.constant_scales)

        self.parameters = torch.cat([window.theta, self.scaled_constants])
        step_scales = torch.cat([initialization.compute_parameter_scales(window), self.constant_step_scales])
        for _ in range(STEPS_PER_ROUND):
            check_deadline()
            self.parameters, loss, damping = levenberg_marquardt.take_step(
                self.least_squares, self.parameters, step_scales, self.damping
            )
            self.damping = max(damping, MIN_RELATIVE_DAMPING * loss)
        self.window = replace(window, theta=self.parameters[:-constant_count])
        self.scaled_constants = self.parameters[-constant_count:]
        return float(evaluation.residual.norm()), float(observation_batch.compute_residual(self.window.theta).norm())

    def train_to_convergence(self, min_tol: float, tracker: BestSolutionTracker) -> Evaluation | None:
        """Train with an increasing PDE weight, and widen the network on stagnation.

        Returns:
            The result of `evaluate_solution` after the last round.
        """
        pde_weight = INITIAL_PDE_WEIGHT
        losses: list[float] = []
        for _ in range(MAX_ROUND_COUNT):
            pde_norm, observation_norm = self.train_round(pde_weight)
            if evaluation := self.evaluate_solution():
                tracker.record_evaluation(evaluation, partial(_try_build_iterate, copy.copy(self), evaluation))
            # The weighted PDE residual may be as large as 3 standard errors of the mean observation.
            mean_standard_error = observation_norm / math.sqrt(len(self.observations))
            balanced_weight = 3 * observation_norm / math.sqrt(len(self.observations)) / pde_norm
            target_weight = min(max(balanced_weight, MIN_FINAL_PDE_WEIGHT), MAX_PDE_WEIGHT)
            losses.append(math.hypot(mean_standard_error, pde_weight * pde_norm) / pde_weight)

            has_stagnated = len(losses) > 4 and min(losses[-3:]) > STAGNATION_RATIO * min(losses[:-3])
            wider_network = initialization.scale_architecture(self.window.network)
            is_at_limit = pde_weight == MAX_PDE_WEIGHT or wider_network.parameter_count > MAX_PARAMETER_COUNT
            is_accurate = max(pde_norm, observation_norm) < min(10 * min_tol, MAX_FINAL_RESIDUAL)
            if is_accurate or (has_stagnated and is_at_limit):
                break
            if has_stagnated:
                initial_theta = self._initialize_parameters(wider_network)
                self.window = initialization.widen_network(self.window, wider_network, initial_theta)
                losses = []
            pde_weight = min(PDE_WEIGHT_INCREASE_FACTOR * pde_weight, max(target_weight, pde_weight))
        return evaluation

    def select_starting_point(self) -> None:
        """Fit the network with a small PDE weight, then scan each constant in turn for the smallest PDE residual."""
        initial_guess = self.scaled_constants.clone()
        for _ in range(SCREENING_ROUND_COUNT):
            self.train_round(SCREENING_PDE_WEIGHT)
        for index, value in enumerate(initial_guess.tolist()):
            trials = self.scaled_constants.repeat(len(WIDE_SCAN_FACTORS), 1)
            trials[:, index] = trials.new_tensor(WIDE_SCAN_FACTORS * (value or 1))
            self.scaled_constants = min([self.scaled_constants, *trials], key=self._compute_pde_residual_norm)

    def evaluate_solution(self) -> Evaluation | None:
        """Evaluate the network as the solution of a problem whose initial condition is the network at t = 0.

        Returns:
            None if that problem is invalid.
        """
        window, observations = self.window, self.observations
        device = window.theta.device
        problem = self.unknowns.build_problem(self.unknowns.initial_problem, self.constant_values)
        if problem is None:
            return None
        grid_size = INITIAL_STATE_GRID_SIZES[problem.dim - 1]
        grid_axes = {name: np.linspace(lower, upper, grid_size) for name, (lower, upper) in problem.domain.items()}
        try:
            placeholder_model = Model(replace(problem, initial=window.centres[0])).append_window(window)
            grid = dict(zip(grid_axes, np.ix_(*grid_axes.values()), strict=True))
            initial_values = Solution(placeholder_model, {}, device)(t=0, **grid)
            model = Model(replace(problem, initial=Samples(initial_values, **grid_axes))).append_window(window)
        except ValueError:
            return None
        settings = {"problem": model.problem.to_dict(), "recipe": RECIPE.to_dict(), "tol": None, "seed": self.seed}
        solution = Solution(model, settings, device, hardware=describe_hardware(device))
        # Each entry of the PDE residual is weighted to equal the relative error that it causes.
        pde_residual = self.least_squares.compute_residual(self.parameters)[: -len(observations)]
        error_scales = np.array(window.scales)
        solver_error_norms = float(pde_residual.norm()) * error_scales * math.sqrt(len(observations))
        residual = observations.compute_residual(solution)
        return Evaluation(solution, observations, residual, error_scales, solver_error_norms)

    def _initialize_parameters(self, network: Network) -> Tensor:
        """Return random parameters for `network`, with the same importance at every candidate point."""
        importance = torch.ones_like(self.spatial_inputs[0])
        return initialization.initialize_parameters(
            network, self.spatial_inputs, importance, RECIPE.sharpness, self.generator
        )

    def _compute_pde_residual_norm(self, scaled_constants: Tensor) -> float:
        check_deadline()
        self.candidates.x[:, -len(scaled_constants) :] = scaled_constants * self.constant_scales
        return float(self.candidates.evaluate(self.window).residual.norm().nan_to_num(math.inf))


def _remove_initial_points(batch: CollocationBatch) -> CollocationBatch:
    """Return `batch` without its last group, which holds the points of the initial-condition penalty."""
    kept = slice(sum(batch.counts[:-1]))
    return replace(
        batch,
        kinds=batch.kinds[:-1],
        counts=batch.counts[:-1],
        x=batch.x[kept],
        t=batch.t[kept],
        input_jets=batch.input_jets[..., kept],
        weights=batch.weights[kept],
    )


def _build_observation_batch(
    observations: Observations, window: Window, template: CollocationBatch
) -> CollocationBatch:
    """Return a batch whose residual norm is the rms difference from `observations`, relative to the window's scale.

    It has the form of an initial-condition penalty, with each point at its own time. The problem, the device and the
    dtype are those of `template`.
    """
    columns = (*observations.coordinates.values(), observations.u)
    *x, t, u = (torch.as_tensor(column).to(template.x) for column in columns)
    return replace(
        template,
        window=window,
        kinds=(InitialTerm(0),),
        counts=(len(u),),
        x=torch.stack(x, 1),
        t=t,
        input_jets=u.expand(template.problem.equation.layout.channel_count, 1, -1),
        weights=torch.full_like(u, 1 / window.scales[0] / math.sqrt(len(u))),
    )


def _measure_discrepancy(evaluation: Evaluation) -> Discrepancy:
    """Return the discrepancy without discounting the PDE residual, which a wrong equation increases too."""
    return Discrepancy.measure(evaluation.observations, evaluation.residual, solver_error_rms=0.0)


def _build_iterate(trainer: AllAtOnceTrainer, evaluation: Evaluation) -> Iterate:
    """Linearize in the constants, with the network parameters eliminated as in variable projection.

    Only the part of a constant's sensitivity that no change of the network can reproduce remains. The standard errors
    thus account for the unknown initial condition.

    Raises:
        NotConverged: If the residual has fewer than `MIN_DEGREES_OF_FREEDOM` degrees of freedom.
    """
    window = trainer.least_squares.pde_batch.window
    observation_count = len(evaluation.observations)
    theta_count = len(window.theta)
    residual, jacobian = trainer.least_squares.linearize(trainer.parameters)
    theta_jacobian, constant_jacobian = jacobian[:theta_count], jacobian[theta_count:].T
    # The damping acts as a Gaussian prior on theta, much wider than the changes of theta in training.
    damping = float(residual @ residual) / observation_count / 10
    parameter_scales = initialization.compute_parameter_scales(window)
    apply_pseudoinverse = levenberg_marquardt.build_pseudoinverse(theta_jacobian, parameter_scales, damping)
    projected_jacobian = constant_jacobian - theta_jacobian.T @ apply_pseudoinverse(constant_jacobian)
    residual_scale = window.scales[0] * math.sqrt(observation_count)  # converts to the units of u
    linearization = LinearizedFit(
        (residual_scale * residual).cpu().numpy(), (residual_scale * projected_jacobian).cpu().numpy()
    )

    # The network fits part of the noise. Hutchinson's trace estimator gives the degrees of freedom that remain.
    signs = residual.new_zeros(len(residual), RANDOM_VECTOR_COUNT)
    random_bits = torch.randint(2, (observation_count, RANDOM_VECTOR_COUNT), generator=trainer.generator)
    signs[-observation_count:] = 2 * random_bits - 1
    projected_signs = (signs - theta_jacobian.T @ apply_pseudoinverse(signs))[-observation_count:]
    degrees_of_freedom = float(projected_signs.square().sum()) / RANDOM_VECTOR_COUNT - len(trainer.constant_scales)
    if degrees_of_freedom < MIN_DEGREES_OF_FREEDOM:
        message = (
            f"With initial=None, the unknown initial condition can fit the noise of all {observation_count} samples, "
            "so no degrees of freedom remain for standard errors. Pass more samples, at several times, or specify the "
            "initial condition."
        )
        raise NotConverged(message, FailureReason.UNRESOLVED, None, evaluation.solution)
    noises = evaluation.residual_norms / math.sqrt(degrees_of_freedom)
    scales, weights = trainer.constant_scales.cpu().numpy(), np.ones(1)
    whitening = Whitening.from_weights(evaluation, weights, noises[0])
    return Iterate(evaluation, linearization, scales, noises, weights, whitening, linearization.jacobian)


def _try_build_iterate(trainer: AllAtOnceTrainer, evaluation: Evaluation) -> Iterate | None:
    try:
        return _build_iterate(trainer, evaluation)
    except NotConverged:
        return None


def _profile_zero_constants(iterate: Iterate, trainer: AllAtOnceTrainer, min_tol: float) -> Iterate:
    """Bound the standard error of each constant that has converged to zero from below, by its profile likelihood.

    Without a diffusion term, the network can be non-smooth between the observations, and any diffusivity then increases
    its residual sharply. Zero is therefore a spurious minimum with a very small standard error, especially for thin
    fronts. A new network, trained with the constant fixed at its initial guess, measures how strongly the observations
    exclude that guess.
    """
    values = trainer.constant_values
    confidence_radii = MIN_NONZERO_Z_SCORE * iterate.compute_standard_errors()
    is_zero = (np.abs(values) < confidence_radii) & (confidence_radii < iterate.scales)
    lower_bounds = np.zeros(len(values))
    device = trainer.constant_scales.device
    for index in np.flatnonzero(is_zero).tolist():
        profile_trainer = AllAtOnceTrainer(trainer.observations, trainer.unknowns, trainer.seed, device)
        profile_trainer.fix_constant(index)
        if evaluation := profile_trainer.train_to_convergence(min_tol, BestSolutionTracker()):
            # The non-smooth network fits more noise, so the sums of squares are compared at equal degrees of freedom.
            noise = iterate.mean_noise
            noise_ratio = noise / _build_iterate(profile_trainer, evaluation).mean_noise
            square_sum_increase = evaluation.mean_residual_norm**2 * (1 - noise_ratio**2)
            z_score = math.sqrt(max(square_sum_increase, noise**2)) / noise
            lower_bounds[index] = abs(profile_trainer.constant_values[index] - values[index]) / z_score
    return replace(iterate, min_standard_errors=lower_bounds)
