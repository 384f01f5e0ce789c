"""Choices of the precise recipe before training: the coordinate encodings and the first window."""

from dataclasses import replace

import torch

from ..analysis.data_jumps import DataJump
from ..analysis.problem_analysis import get_analysis
from ..analysis.scales import Scales
from ..lifting.corner_inputs import CornerInputs
from ..lifting.correctors import build_correctors
from ..lifting.interface_inputs import build_interface_inputs
from ..lifting.jump_response import JumpInputs
from ..lifting.parameter_inputs import ParameterInputs
from ..lifting.selection import choose_time_exponent
from ..lifting.smoothing import count_smoothed_features
from ..pde.problem import Problem
from ..pinn.extensions.coordinate_encodings import CoordinateEncoding
from ..pinn.extensions.custom_embedding import CustomEmbedding
from ..pinn.model import Model
from ..pinn.network import Network
from ..pinn.window import InputFeature, Window
from ..recipes import Precise, require_trainable_size
from ..symbolic.expression import ZERO, differentiate
from ..symbolic.variables import select_unknown_variables

RBF_OUTPUT_COUNT = 3  # weighted sums of the RBFs; each is an input of the perceptron
# The encoding of a non-periodic axis, by the sides (0 is lower, 1 is upper) about which u is even.
ENCODING_KINDS: dict[frozenset[int], str] = {
    frozenset(): "line",
    frozenset({0}): "fold-",
    frozenset({1}): "fold+",
    frozenset({0, 1}): "fold",
}
SYMMETRY_PERTURBATION = 1e-3  # added to each unknown in the symmetry test, relative to its largest initial value
SYMMETRY_TOLERANCE = 1e-11  # relative; it allows for rounding error


def _adapt_to_fronts(model: Model, recipe: Precise) -> Precise:
    """Return the recipe for the window after `model`, under degenerate diffusion.

    The window must not depend on its initial state, unless that is a lifting function. The state has a derivative
    discontinuity at the front, which the solution does not keep there.
    """
    is_lifted = bool(model.liftings) and not model.windows
    return replace(recipe, hard_start=False, initial_feature=recipe.initial_feature and is_lifted)


def count_smoothed_copies(problem: Problem, recipe: Precise) -> int:
    """Return the number of smoothed initial states among a window's inputs.

    A parametric problem has none, because they need a single heat series.
    """
    return recipe.blurs if recipe.initial_feature and recipe.lift and not problem.parameter_ranges else 0


def create_window(model: Model, recipe: Precise, scales: Scales, t1: float, seed: int) -> Window:
    """Return the window from the end of `model` to `t1`, with an empty `theta`.

    Its network already has inputs for the smoothed features, which `CollocationPointSet.prepare_window` attaches.
    `seed` initializes a custom embedding.
    """
    problem = model.problem
    front_profile = get_analysis(problem).front_profile
    if front_profile:
        recipe = _adapt_to_fronts(model, recipe)
    encodings = choose_encodings(problem)
    operator = problem.operator
    input_features = [_build_singular_features(component, recipe) for component in problem.components]
    input_features[-1] += build_interface_inputs(problem, bool(model.liftings), 0.0)
    if problem.parameter_ranges:
        input_features[-1].append(ParameterInputs(len(problem.parameter_ranges)))

    spatial_count = sum(encoding.input_count for encoding in encodings)
    input_count = spatial_count + 1  # the time
    if recipe.initial_feature:
        input_count += operator.unknown_count
    input_count += sum(feature.count for features in input_features for feature in features)
    input_count += operator.field_count * count_smoothed_features(count_smoothed_copies(problem, recipe), problem.dim)
    embedding = CustomEmbedding.from_module(recipe.features, spatial_count, seed)
    rbf_output_count = min(recipe.rbfs, RBF_OUTPUT_COUNT)
    network = Network(
        spatial_count,
        input_count,
        recipe.rbfs,
        rbf_output_count,
        recipe.width,
        recipe.depth,
        embedding,
        operator.unknown_count,
        recipe.activation,
    )
    require_trainable_size(network.parameter_count, recipe)
    has_layers = recipe.hard_start or (front_profile and recipe.initial_feature)
    return Window(
        model.t_reached,
        t1,
        encodings,
        network,
        theta=torch.empty(0),
        hard_start=recipe.hard_start,
        centres=scales.centres,
        scales=scales.half_ranges,
        time_exponent=choose_time_exponent(model, scales) if has_layers else 1.0,
        input_features=tuple(map(tuple, input_features)),
        uses_initial_feature=recipe.initial_feature,
        front_profile=front_profile,
    )


def _build_singular_features(component: Problem, recipe: Precise) -> list[InputFeature]:
    """Return the inputs for the corner singularities, the narrow features and the jumps in time of one field."""
    if not (recipe.initial_feature and recipe.lift):
        return []
    analysis = get_analysis(component)
    corners = analysis.incompatible_corners
    features: list[InputFeature] = [CornerInputs.from_corners(component, corners)] if corners else []
    features += build_correctors(component)
    copy_count = count_smoothed_copies(component, recipe)
    if copy_count and any(DataJump(component, t).exists for t in analysis.discontinuity_times):
        features.append(JumpInputs(copy_count))
    return features


def choose_encodings(problem: Problem) -> tuple[CoordinateEncoding, ...]:
    """Return an encoding for each axis that enforces as many of its boundary conditions as possible."""
    geometry = problem.geometry
    encodings = []
    for axis, bounds in enumerate(geometry.bounds):
        if geometry.is_periodic(axis):
            kind = "circle"
        else:
            kind = ENCODING_KINDS[frozenset(side for side in (0, 1) if _is_even_about(problem, axis, side))]
        encodings.append(CoordinateEncoding(kind, *bounds))
    return tuple(encodings)


def _is_even_about(problem: Problem, axis: int, side: int) -> bool:
    """Return whether the even extension of the solution about a face solves the problem.

    That needs homogeneous Neumann conditions, and that `rhs` and the conditions on the other axes are invariant under
    reflection in the face. Invariance is tested numerically, on perturbed samples of the initial state.
    """
    geometry, equation = problem.geometry, problem.equation
    conditions = [condition for condition in geometry.get_axis_conditions(axis) if condition.side == side]
    if not conditions or any(condition.is_dirichlet or condition.formula is not ZERO for condition in conditions):
        return False
    axis_name, face_coordinate = problem.axes[axis], geometry.bounds[axis][side]

    # Perturb the samples, so that an asymmetric term is not hidden by a factor that is zero at t = 0.
    variables = dict(equation.initial_samples)
    ramp = torch.linspace(0, 1, len(variables["u"]), dtype=torch.float64)
    variables["t"] = problem.t_end * ramp
    odd_names, even_names = [], []
    for variable in select_unknown_variables(variables):
        name = variable.name
        if variable.axes.count(axis_name) % 2:
            odd_names.append(name)
            variables[name] = variables[name] + ramp
        else:
            even_names.append(name)
        if not variable.axes:
            variables[name] = variables[name] + SYMMETRY_PERTURBATION * ramp * (float(variables[name].abs().max()) or 1)
    reflected = variables | {name: -variables[name] for name in odd_names}
    reflected[axis_name] = 2 * face_coordinate - variables[axis_name]

    formulas = [*problem.operator.formulas_and_means]
    formulas += [differentiate(formula, name) for formula in formulas for name in even_names]
    formulas += [other.formula for other in geometry.boundary_conditions if other.axis != axis]
    # No condition acts on the other fields, so their initial states must be even themselves.
    constrained = {condition.unknown for condition in conditions}
    formulas += [state for field, state in enumerate(equation.initial_fields) if field not in constrained]
    pairs = ((formula(variables).nan_to_num(), formula(reflected).nan_to_num()) for formula in formulas)
    return all((value - image).abs().max() <= SYMMETRY_TOLERANCE * value.abs().max() for value, image in pairs)
