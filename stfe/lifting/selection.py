"""The choice of the unknowns that get a lifting function, and of the first window's length and time exponent."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ..analysis.coupling import INSTABILITY_TIME_SCALE, SAMPLE_COUNT, compute_scan_wavevectors
from ..analysis.problem_analysis import get_analysis
from ..analysis.scales import Scales
from ..pde.problem import Problem
from ..pde.residuals import compute_boundary_residual, name_variables
from ..pde.symbol import compute_eigenvalues, compute_symbol
from ..pinn.model import Model
from ..pinn.window import Lifting
from ..symbolic.expression import ZERO, differentiate, is_smooth
from ..symbolic.variables import UnknownVariable
from .auxiliary import add_auxiliary_liftings
from .heat_series import HeatSeries
from .parametric import ParametricHeatSeries, build_interpolation_problems, build_lifting
from .principal_part import collect_derivative_coefficients, compute_principal_part
from .projection import estimate_unlifted_error
from .smoothing import has_initial_jump

BOUNDARY_TEST_POINT_COUNTS = (2, 33, 9)  # on each axis, by dimension
COMPATIBILITY_TOLERANCE = 1e-12  # for the boundary residual of u₀, relative to max |u₀|
NEGLIGIBLE_LAYER_RATIO = 1e-6  # of the boundary layer of u to that of the lifting function
MIN_CURVATURE_RATIO = 10.0  # of u₀ on a narrow feature to the following quantile over the domain
TYPICAL_CURVATURE_QUANTILE = 0.9
UNLIFTED_ERROR_RATIO = 0.1  # of the truncation tolerance: a larger error makes a fourth-order field need a lifting
MAX_GROWTH_EXPONENT = 4.0  # of a lifting function within a window of prescribed length
MIN_FRONT_JUMP_RATIO = 0.9  # for `has_initial_jump`, which measures 2^(−exponent) at a front
TEST_INSTANCE_COUNT = 2  # across each parameter range, at which the smoothness of u₀ is tested


def build_liftings(
    problem: Problem, tolerances: Sequence[float], device: torch.device, window_length: float = 0.0
) -> dict[int, Lifting]:
    """Return the lifting function of each unknown that benefits from one, by the index of the unknown.

    Args:
        problem: The problem, which may be parametric.
        tolerances: For each field, the target for the rms truncation error over space and time, in its own units.
        device: The device of the coefficients.
        window_length: The length of the first window, if it is prescribed and not from `choose_first_window_length`.
    """
    layered_fields = {interfaces.flux.field for interfaces in get_analysis(problem).interfaces}
    field_liftings = {
        field: _limit_growth(build_lifting(problem, tolerance, device, field), window_length)
        for field, (component, tolerance) in enumerate(zip(problem.components, tolerances, strict=True))
        if is_lifting_beneficial(component)
        or (field in layered_fields and any(component.equation.mean_diffusivities))
        or _needs_fourth_order_lifting(problem, field, tolerance)
    }
    analysis = get_analysis(problem)
    if analysis.front_profile and isinstance(series := field_liftings.get(0), HeatSeries):
        # A front keeps its derivative discontinuity, which the heat equation would remove.
        return {0: series} if has_initial_jump(series, analysis.scales.half_ranges[0], MIN_FRONT_JUMP_RATIO) else {}
    return add_auxiliary_liftings(problem, field_liftings)


def _limit_growth(lifting: HeatSeries | ParametricHeatSeries, duration: float) -> Lifting:
    """Return `lifting`, without its negative diffusion if u would saturate well within `duration`."""

    def limit_series(series: HeatSeries) -> HeatSeries:
        if series.principal_part.max_growth_rate * duration <= MAX_GROWTH_EXPONENT:
            return series
        return replace(series, diffusivities=[max(diffusivity, 0.0) for diffusivity in series.diffusivities])

    if isinstance(lifting, ParametricHeatSeries):
        return replace(lifting, node_series=list(map(limit_series, lifting.node_series)))
    return limit_series(lifting)


def _needs_fourth_order_lifting(problem: Problem, field: int, tolerance: float) -> bool:
    """Return whether `field` has hyperdiffusion, and its error without a lifting function would be significant.

    A smooth u₀ gets none, because the terms of lower order often balance the hyperdiffusion, as at an interface.
    """
    if not compute_principal_part(problem, field).hyperdiffusivities:
        return False
    instances = build_interpolation_problems(problem, [TEST_INSTANCE_COUNT] * len(problem.parameter_ranges))
    return any(
        estimate_unlifted_error(instance, tolerance, field) > UNLIFTED_ERROR_RATIO * tolerance
        for instance in instances
        if compute_principal_part(instance, field).hyperdiffusivities
    )


def is_lifting_beneficial(problem: Problem) -> bool:
    """Return whether the lifting function of `problem`, an entry of `Problem.components`, makes training easier.

    It needs diffusion, and always helps with non-smooth or incompatible data. With smooth data it has a boundary
    layer wherever u₀ is curved on a Dirichlet face. If u has no such layer, the network would have to cancel it.
    """
    geometry, equation = problem.geometry, problem.equation
    if not any(equation.mean_diffusivities):
        return False
    if not is_smooth(equation.initial_state) or get_analysis(problem).incompatible_corners or geometry.periodic_axes:
        return True

    x = geometry.build_uniform_grid(BOUNDARY_TEST_POINT_COUNTS[problem.dim - 1])
    t = x.new_zeros(len(x))
    u = equation.evaluate_initial_jets(x, equation.layout)
    variables = name_variables(problem, x, t, u)
    second_derivatives = (variables[UnknownVariable(0, 2 * name).name] for name in problem.axes)
    diffusion = sum(map(torch.mul, second_derivatives, equation.mean_diffusivities, strict=True), torch.zeros_like(t))

    # The strength of a layer is the difference between u_t inside the domain and u_t on the face, at t = 0.
    solution_layer = lifting_layer = 0.0
    for condition in geometry.boundary_conditions:
        lower, upper = geometry.bounds[condition.axis]
        is_on_face = x[:, condition.axis] == (lower, upper)[condition.side]
        mismatch = compute_boundary_residual(problem, condition, x, t, u)[is_on_face].abs().max()
        if not condition.is_dirichlet:
            mismatch = mismatch * (upper - lower)  # in the units of u
        if not mismatch <= COMPATIBILITY_TOLERANCE * equation.initial_samples["u"].abs().max():
            return True
        if condition.is_dirichlet:
            rate_mismatch = equation.rhs(variables) - differentiate(condition.formula, "t")(variables)
            solution_layer += float(rate_mismatch.expand(len(x))[is_on_face].abs().sum())
            lifting_layer += float(diffusion[is_on_face].abs().sum())
    has_spurious_layer = solution_layer < NEGLIGIBLE_LAYER_RATIO * lifting_layer
    return not has_spurious_layer and not _is_curved_on_narrow_feature(problem)


def _is_curved_on_narrow_feature(problem: Problem) -> bool:
    """Return whether u₀ has a high curvature on a narrow feature of the equation.

    The equation sustains that curvature, whereas the lifting function would diffuse it.
    """
    variables = problem.equation.initial_samples
    offsets = torch.linspace(-2, 2, len(variables["u"]), dtype=torch.float64)  # in half widths
    for axis, name in enumerate(problem.axes):
        curvature = differentiate(differentiate(problem.equation.initial_state, name), name)
        typical_curvature = curvature(variables).abs().quantile(TYPICAL_CURVATURE_QUANTILE)
        for centre, half_width in get_analysis(problem).feature_centres[axis]:
            on_feature = variables | {name: (centre + half_width * offsets).clamp(*problem.geometry.bounds[axis])}
            if curvature(on_feature).abs().max() > MIN_CURVATURE_RATIO * typical_curvature:
                return True
    return False


def choose_first_window_length(model: Model, scales: Scales) -> float:
    """Return `scales.time_scale`, or the longer time for which a lifting function with hyperdiffusion stays close to u.

    The time scale of noise is that of its fastest modes. The lifting function covers their decay, whereas the network
    of a later window would have to represent them. The longer time follows from a bound on the growth of u minus the
    lifting function: the symbol of the terms that it omits, plus its own growth rate, at the worst wavevector.
    """
    problem = model.problem
    fields = [unknown for unknown in model.liftings if unknown < problem.operator.field_count]
    principal_parts = {field: compute_principal_part(problem, field) for field in fields}
    if not any(part.hyperdiffusivities for part in principal_parts.values()):
        return scales.time_scale
    wavevectors = compute_scan_wavevectors(problem)
    lifted_rates = wavevectors.new_zeros(len(wavevectors), problem.operator.field_count)
    for field, part in principal_parts.items():
        for index, coefficient in part.list_terms():
            lifted_rates[:, field] += coefficient * (-1) ** (len(index) // 2) * wavevectors[:, list(index)].prod(1)
    samples = problem.equation.select_initial_samples(SAMPLE_COUNT)
    omitted = compute_symbol(problem.operator, samples, wavevectors) - lifted_rates.diag_embed()[:, None]
    rate = float((compute_eigenvalues(omitted).abs().amax((1, 2)) + lifted_rates.amax(1)).max())
    return max(scales.time_scale, min(problem.t_end / 2, INSTABILITY_TIME_SCALE / max(rate, 1e-300)))


def choose_time_exponent(model: Model, scales: Scales) -> float:
    """Return the smallest leading exponent in t of any field minus its initial state in the first window."""
    fields = [unknown for unknown in model.liftings if unknown < model.problem.operator.field_count]
    return min((_compute_layer_exponent(model, field, scales.half_ranges[field]) for field in fields), default=1.0)


def _compute_layer_exponent(model: Model, field: int, scale: float) -> float:
    """Return the exponent in t of the change that the layers of the lifted `field` cause in any field: 1, 1/2 or 0.

    The layer at a derivative discontinuity or at a boundary has the thickness √t. Any derivative term other than the
    lifting function's own diffusion causes a change of O(√t) there. If such a term is of the second order, as with a
    variable diffusivity or cross-diffusion, a jump has a different similarity profile for every t > 0, so the change
    is O(1). Under hyperdiffusion the thickness is t^(1/4), and a second derivative causes O(√t) at a jump.
    """
    problem, lifting = model.problem, model.liftings[field]
    series = lifting.node_series[0] if isinstance(lifting, ParametricHeatSeries) else lifting
    assert isinstance(series, HeatSeries)
    if series.hyperdiffusivities:
        return 0.5
    term_orders = set()
    for row in range(problem.operator.field_count):
        for index, coefficient in collect_derivative_coefficients(problem.operator, row, field).items():
            is_diffusion = row == field and len(index) == 2 and index[0] == index[1]
            if not (is_diffusion and coefficient.variables <= set(problem.geometry.parameter_symbols)):
                term_orders.add(len(index))
    if max(term_orders, default=0) > 1:
        return 0.0 if has_initial_jump(series, scale) else 0.5
    has_boundary_layer = any(
        condition.unknown == field and (condition.is_dirichlet or condition.formula is not ZERO)
        for condition in problem.geometry.boundary_conditions
    )
    return 0.5 if 1 in term_orders or has_boundary_layer else 1.0
