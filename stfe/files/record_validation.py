"""Validation of stored records: their structure, ranges and consistency, before any object is built from them.

Every size that a record declares is bounded by a limit of the solver or by the size of a stored array. Other keys
are ignored.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch

from ..analysis import corner_singularities
from ..estimation.propagation import DEGREE
from ..lifting.interface_inputs import build_interface_inputs
from ..lifting.parametric import MAX_SERIES_COUNT
from ..lifting.projection import MAX_SINGULARITY_COUNT, MAX_TERM_COUNT
from ..pde.problem import Problem
from ..pinn.extensions.coordinate_encodings import ANGLE_RANGES, CoordinateEncoding
from ..pinn.network import Network
from ..symbolic.activations import ACTIVATIONS, DEFAULT_ACTIVATION
from .canonical_settings import canonicalize_settings
from .record_entry import RecordEntry

ROUNDING_TOLERANCE = 1e-9  # relative; a computed time or coordinate may exceed its bound by rounding
MAX_SINGULARITY_ORDER = 3  # a jump of the second derivative


def validate_record(kind: str, record: Any) -> None:
    """Raise ValueError, naming the invalid value, unless `record` is a valid record of `kind` in the current format."""
    entry = RecordEntry(record, "record")
    entry["settings"].as_type(dict)
    VALIDATORS[kind](entry)


def _validate_solution(solution: RecordEntry) -> None:
    problem = _validate_run(solution)
    _validate_estimated_model(solution, solution["settings"], problem)
    solution["error_curve"].as_list(2)
    solution["hardware"].as_type(str)


def _validate_checkpoint(checkpoint: RecordEntry) -> None:
    problem = _validate_run(checkpoint)
    settings = checkpoint["settings"]
    _validate_model(checkpoint["model"], settings, problem)
    if checkpoint.get("best").is_present:
        _validate_estimated_model(checkpoint["best"], settings, problem)
    if settings["recipe"]["name"].value == "Paper":
        _validate_paper_state(checkpoint["state"], checkpoint["model"], settings["recipe"])
    else:
        has_estimate = settings["tol"].is_present and bool(checkpoint["model"]["windows"].value)
        _validate_adaptive_state(checkpoint["state"], problem, has_estimate)


def _validate_run(run: RecordEntry) -> Problem:
    """Validate the keys that a solution and a checkpoint share, and return the problem."""
    settings = run["settings"]
    recipe = settings["recipe"]
    recipe["name"].require(recipe["name"].value in ("Paper", "Precise"), "'Paper' or 'Precise'")
    recipe["version"].as_integer(1)
    settings["seed"].as_integer()
    if settings["tol"].is_present:
        settings["tol"].as_positive_number()
    run["seconds"].as_number(0)
    for row in run["history"].as_list():
        row.require(all(isinstance(value, int | float) for value in row.as_type(dict).values()), "a dict of numbers")
    return Problem(**settings["problem"].as_type(dict))


def _validate_estimated_model(result: RecordEntry, settings: RecordEntry, problem: Problem) -> None:
    _validate_model(result["model"], settings, problem)
    windows = result["model"]["windows"]
    windows.require(windows.value or result.get("failure").is_present, "a list of at least one window")
    result["error_estimate"].as_magnitude()
    if result.get("error_curve").is_present:
        times, errors = result["error_curve"].as_list(2)
        _validate_curve(times, errors, problem)


def _validate_curve(times: RecordEntry, magnitudes: RecordEntry, problem: Problem) -> None:
    """Validate ascending `times` in [0, t_end], with one non-negative value of `magnitudes` for each."""
    _validate_magnitudes(magnitudes, _validate_times(times, problem))


def _validate_magnitudes(magnitudes: RecordEntry, count: int | None = None) -> None:
    for magnitude in magnitudes.as_list(count):
        magnitude.as_magnitude()


def _validate_times(times: RecordEntry, problem: Problem) -> int:
    """Validate ascending `times` in [0, t_end], and return their number."""
    values = [_validate_time(time, problem) for time in times.as_list()]
    tolerance = ROUNDING_TOLERANCE * problem.t_end
    times.require(all(earlier <= later + tolerance for earlier, later in pairwise(values)), "in ascending order")
    return len(values)


def _validate_time(time: RecordEntry, problem: Problem) -> float:
    """Return a time in [0, t_end], up to rounding."""
    return time.as_number(0, problem.t_end * (1 + ROUNDING_TOLERANCE))


def _validate_coordinate(coordinate: RecordEntry, lower: float, upper: float) -> float:
    """Return a number in [lower, upper], up to rounding."""
    tolerance = ROUNDING_TOLERANCE * max(abs(lower), abs(upper))
    return coordinate.as_number(lower - tolerance, upper + tolerance)


def _validate_model(model: RecordEntry, settings: RecordEntry, problem: Problem) -> None:
    is_same_problem = canonicalize_settings(model["problem"].value) == canonicalize_settings(settings["problem"].value)
    model["problem"].require(is_same_problem, "equal to settings.problem")
    liftings = model["liftings"].as_list(problem.operator.unknown_count)
    for lifting, component in zip(liftings, problem.components, strict=False):
        _validate_lifting(lifting, component)
    for lifting in liftings[problem.operator.field_count :]:
        lifting.require(not lifting.is_present, "null for an auxiliary unknown")
    if "member" in model.value:
        _validate_parameter_values(model["member"], problem)
    t_reached = 0.0
    for window in model["windows"].as_list():
        available_input_count = _validate_window(window, problem)
        window["t0"].require(window["t0"].value == t_reached, f"{t_reached}, where the previous window ends")
        t_reached = window["t1"].value
        for field, features in enumerate(window["input_features"].as_list()):
            if (smoothed := features["smoothed"]).is_present:
                available_input_count += _validate_smoothed_features(
                    smoothed, liftings[field], problem.components[field]
                )
        window["network"]["inputs"].as_integer(1, available_input_count)


def _validate_parameter_values(values: RecordEntry, problem: Problem) -> None:
    for name, bounds in problem.parameter_ranges.items():
        _validate_coordinate(values[name], *bounds)


def _validate_lifting(lifting: RecordEntry, component: Problem) -> None:
    if lifting.is_present and component.parameter_ranges:
        _validate_parametric_series(lifting, component)
    elif lifting.is_present:
        _validate_heat_series(lifting, component)


def _validate_parametric_series(lifting: RecordEntry, problem: Problem) -> None:
    counts = [
        count.as_integer(1, MAX_SERIES_COUNT) for count in lifting["counts"].as_list(len(problem.parameter_ranges))
    ]
    lifting["counts"].require(math.prod(counts) <= MAX_SERIES_COUNT, f"of product at most {MAX_SERIES_COUNT}")
    lifting["error"].as_magnitude()
    for node_series in lifting["lifts"].as_list(math.prod(counts)):
        _validate_heat_series(node_series, problem)


def _validate_heat_series(lifting: RecordEntry, problem: Problem) -> None:
    has_hyperdiffusion = bool(lifting.get("hyperdiffusivities", []).as_list())
    for diffusivity in lifting["diffusions"].as_list(problem.dim):
        diffusivity.as_number(-math.inf if has_hyperdiffusion else 0)
    if has_hyperdiffusion:
        for row in lifting["hyperdiffusivities"].as_list(problem.dim):
            for hyperdiffusivity in row.as_list(problem.dim):
                hyperdiffusivity.as_number(0)
    lifting["error"].as_magnitude()
    lifting.get("negligible", 0).as_number(0)
    if lifting.get("stepped_at").is_present:
        _validate_time(lifting["stepped_at"], problem)
    nonmodal_counts = [len(problem.geometry.get_axis_conditions(axis)) for axis in range(problem.dim)]
    if lifting.get("corners", []).as_list():
        for axis, series in enumerate(lifting["corners"].as_list(problem.dim)):
            nonmodal_counts[axis] += _validate_singular_terms(series, problem.geometry.bounds[axis])
    coefficients = lifting["coefficients"].as_array(problem.dim)
    has_modes = all(size > count for size, count in zip(coefficients.shape, nonmodal_counts, strict=True))
    lifting["coefficients"].require(
        has_modes and coefficients.dtype == torch.float64, f"float64 and larger than {nonmodal_counts} on each axis"
    )


def _validate_singular_terms(series: RecordEntry, bounds: tuple[float, float]) -> int:
    """Validate the singular terms of a heat series along one axis, and return the number of singularities."""
    singularities, terms = series.as_list(2)
    singularities.require(
        len(singularities.as_type(list)) <= MAX_SINGULARITY_COUNT,
        f"a list of at most {MAX_SINGULARITY_COUNT} singularities",
    )
    for singularity in singularities.as_list():
        position, order = singularity.as_list(2)
        _validate_coordinate(position, *bounds)
        order.as_integer(1, MAX_SINGULARITY_ORDER)
    first_term, last_term = terms.as_list(2)
    max_first_term = last_term.as_integer(1 if singularities.value else 0, MAX_TERM_COUNT)
    first_term.as_integer(0, max_first_term)
    return len(singularities.value)


def _validate_window(window: RecordEntry, problem: Problem) -> int:
    """Validate a window, and return the number of inputs that it can supply, excluding smoothed features."""
    window["t1"].require(_validate_time(window["t1"], problem) > _validate_time(window["t0"], problem), "above t0")
    window["hard_start"].as_type(bool)
    unknown_count = problem.operator.unknown_count
    for centre in window["centres"].as_list(unknown_count):
        centre.as_number()
    for scale in window["scales"].as_list(unknown_count):
        scale.as_positive_number()
    if (profile := window.get("front_profile")).is_present:
        floor, exponent = profile.as_list(2)
        floor.as_number()
        exponent.as_positive_number()
    window.get("onset", 1).as_number(0, 1)
    spatial_count = sum(
        _validate_encoding(encoding, problem, axis)
        for axis, encoding in enumerate(window["charts"].as_list(problem.dim))
    )
    _validate_network(window["network"], window["theta"], spatial_count, unknown_count)
    state_count = unknown_count if window["initial_feature"].as_type(bool) else 0
    field_features = window["input_features"].as_list(problem.operator.field_count)
    feature_count = sum(map(_validate_field_features, field_features, problem.components, strict=True))
    feature_count += sum(feature.count for feature in build_interface_inputs(problem, True, 0.0))
    coordinate_count = spatial_count + 1  # including time
    return coordinate_count + state_count + feature_count + len(problem.parameter_ranges)


def _validate_field_features(features: RecordEntry, component: Problem) -> int:
    """Validate the features of one field, except the smoothed ones, and return the number of inputs they supply."""
    corners = [_validate_corner(corner, component) for corner in features["corners"].as_list()]
    correctors = features["correctors"].as_list()
    for corrector in correctors:
        _validate_corrector(corrector, component)
    count = len(corner_singularities.build_singular_functions(component, corners)) + len(correctors)
    if (response := features.get("jump_response")).is_present:
        response["series"].as_type(dict)
        _validate_lifting(response["series"], component)
        if response["steady_state"].is_present:
            _validate_corrector(response["steady_state"], component)
    if (inputs := features.get("jump_inputs")).is_present:
        copy_count = inputs["count"].as_integer(1)
        if inputs["smoothed"].is_present:
            smoothed_count = _validate_smoothed_features(inputs["smoothed"], response, component)
            inputs["count"].as_integer(smoothed_count, smoothed_count)
        count += copy_count
    return count


def _validate_corrector(corrector: RecordEntry, problem: Problem) -> None:
    corrector.require(problem.dim == 1, "absent in 2D and 3D")
    edges, coefficients = corrector["edges"].as_array(1), corrector["coefficients"].as_array(2)
    corrector["edges"].require(len(edges) > 1 and (edges.diff() > 0).all(), "at least two ascending values")
    covers_all_intervals = len(coefficients) and coefficients.shape[1] == len(edges) - 1
    corrector["coefficients"].require(covers_all_intervals, "one column for each interval of edges")


def _validate_encoding(encoding: RecordEntry, problem: Problem, axis: int) -> int:
    """Validate the coordinate encoding of `axis`, and return the number of network inputs that it supplies."""
    kinds = ("raw", *ANGLE_RANGES)
    encoding["kind"].require(encoding["kind"].value in kinds, f"one of {kinds}")
    bounds = problem.geometry.bounds[axis]
    encoding.require((encoding["lower"].value, encoding["upper"].value) == bounds, f"on {bounds}")
    return CoordinateEncoding(**encoding.value).input_count


def _validate_corner(corner: RecordEntry, problem: Problem) -> corner_singularities.Corner:
    """Return the indices of the two boundary conditions that meet at `corner`."""
    conditions = problem.geometry.boundary_conditions
    first, second = (index.as_integer(0, len(conditions) - 1) for index in corner.as_list(2))
    corner.require(conditions[first].axis != conditions[second].axis, "a pair of adjacent boundaries")
    return first, second


def _validate_network(network: RecordEntry, theta: RecordEntry, spatial_count: int, unknown_count: int) -> None:
    """Validate the result of `model_records._encode_network`, and that `theta` has its number of parameters."""
    parameter_count = len(theta.as_array(1))
    network["spatial"].as_integer(spatial_count, spatial_count)
    input_count = network["inputs"].as_integer(spatial_count + 1, parameter_count)
    rbf_count = network["rbfs"].as_integer(0, parameter_count)
    rbf_output_count = network["features"].as_integer(min(rbf_count, 1), rbf_count)
    width = network["width"].as_integer(1, parameter_count)
    depth = network["depth"].as_integer(1, parameter_count // width)
    network["outputs"].as_integer(unknown_count, unknown_count)
    activation = network.get("activation", DEFAULT_ACTIVATION)
    activation.require(activation.as_type(str) in ACTIVATIONS, f"one of {list(ACTIVATIONS)}")
    if (anchor := network.get("anchor")).is_present:
        anchor.require(len(anchor.as_array(1)) == parameter_count, "of the size of theta")
    max_embedding_size = 0
    embedding = network.get("own")
    if embedding.is_present:
        embedding["name"].as_type(str)
        embedding["spatial"].as_integer(spatial_count, spatial_count)
        input_count += embedding["sample"].as_array(2).shape[1]
        state = embedding["state"]
        max_embedding_size = sum(state[name].as_type(torch.Tensor).numel() for name in state.as_type(dict))
    builtin = Network(spatial_count, input_count, rbf_count, rbf_output_count, width, depth, output_count=unknown_count)
    theta.require(0 <= parameter_count - builtin.parameter_count <= max_embedding_size, "of the size of its network")


def _validate_smoothed_features(smoothed: RecordEntry, model_lifting: RecordEntry, problem: Problem) -> int:
    """Validate the smoothed features of a window, and return the number of network inputs that they supply."""
    if smoothed["lift"].is_present:
        _validate_heat_series(smoothed["lift"], problem)
    else:
        model_lifting.require(model_lifting.is_present, f"present, because {smoothed.path} refers to it")
    smoothed_count = len([time.as_positive_number() for time in smoothed["times"].as_list()])
    whitening_matrix = smoothed["mixture"].as_array(2)
    smoothed["mixture"].require(
        smoothed_count
        and whitening_matrix.shape == (smoothed_count, smoothed_count)
        and whitening_matrix.dtype == torch.float64,
        "a float64 matrix with a row and a column for each of times",
    )
    smoothed["order"].as_number(0, 1)
    if not smoothed["steepness"].is_present:
        return smoothed_count
    _validate_heat_series(smoothed["steepness"], problem)
    return smoothed_count + 1


def _validate_paper_state(state: RecordEntry, model: RecordEntry, recipe: RecordEntry) -> None:
    windows = model["windows"].as_list()
    if not windows:
        state.require(not state.get("training").value, "not in training, because the model has no window")
        return
    is_training = state["training"].as_type(bool)
    epoch_count = recipe["epochs"].as_integer(1)
    state["epoch"].as_integer(1, epoch_count - 1 if is_training else epoch_count)
    theta = windows[-1]["theta"].value
    optimizer_state = state["adam"]
    if "optimiser" in recipe.value:
        optimizer_state["theta"].require(
            optimizer_state["theta"].as_array(1).shape == theta.shape, "of the shape of theta"
        )
        for item in optimizer_state["optimiser"].as_list():
            _, parameter_state = item.as_list(2)
            parameter_state.as_type(dict)
    else:
        moments = optimizer_state.as_array(2, finite=False)
        optimizer_state.require(
            moments.shape == (3, len(theta)) and moments.dtype == theta.dtype, "theta and two moments"
        )


def _validate_adaptive_state(state: RecordEntry, problem: Problem, has_estimate: bool) -> None:
    state["sweep"].as_integer()
    budget = state["budget"]
    budget["aim"].as_positive_number()
    _validate_curve(budget["times"], budget["weights"], problem)
    budget["times"].require(len(budget["times"].value) >= 2, "a list of at least 2 times")
    for unit in budget["field_units"].as_list(problem.operator.field_count):
        unit.as_positive_number()
    state["pace"]["length"].as_number(0)
    state["pace"].get("growth_limit", 1.0).as_number(1)
    state["pace"]["gain"].as_positive_number()
    state["pace"].get("linear_gain", 1.0).as_positive_number()
    for window in state["plan"].as_list():
        _validate_window(window, problem)
    for parameter_values in state.get("members", []).as_list():
        _validate_parameter_values(parameter_values, problem)
    _validate_magnitudes(state.get("failed_checks", []))
    if has_estimate:
        estimate = state["estimate"]
        instance_estimates = estimate["each"].as_list() if problem.parameter_ranges else [estimate]
        for instance_estimate in instance_estimates:
            _validate_estimator_state(instance_estimate, problem)


def _validate_estimator_state(estimate: RecordEntry, problem: Problem) -> None:
    node_counts = []
    for edges, bounds in zip(estimate["edges"].as_list(problem.dim), problem.geometry.bounds, strict=True):
        positions = [_validate_coordinate(edge, *bounds) for edge in edges.as_list()]
        edges.require(len(positions) >= 2 and positions == sorted(set(positions)), "at least 2 ascending coordinates")
        node_counts.append((len(positions) - 1) * (DEGREE + 1))
    field_count = problem.operator.field_count
    error, shape = estimate["error"].as_array(1 + problem.dim, finite=False), [field_count, *node_counts]
    estimate["error"].require(list(error.shape) == shape, f"of the shape of its fields and its mesh, {shape}")
    estimate["shares"].require(estimate["shares"].value, "a list of at least one error contribution")
    for contribution in estimate["shares"].as_list():
        t0, t1, *magnitudes = contribution.as_list(5)
        t1.require(_validate_time(t1, problem) > _validate_time(t0, problem), "above the start of its window")
        for magnitude in magnitudes:
            magnitude.as_magnitude()
    times = estimate["times"]
    times.require(times.value, "a list of at least one time")
    for rms_errors in estimate["rms_errors"].as_list(_validate_times(times, problem)):
        _validate_magnitudes(rms_errors, field_count)
    for extrema in estimate["solution_range"].as_list(2):
        for extremum in extrema.as_list(field_count):
            extremum.as_number()
    _validate_magnitudes(estimate["solution_square_integrals"], field_count)
    _validate_magnitudes(estimate["regularization_square_integrals"], field_count)
    estimate["weighted_final_error"].as_magnitude()


def _validate_reference(reference: RecordEntry) -> None:
    problem = reference["settings"]["problem"]
    values = reference["values"].as_array(2 + len(problem["domain"].as_type(dict)))
    field_count = len(problem["rhs"].value) if isinstance(problem["rhs"].value, dict) else 1
    reference["values"].require(len(values) == field_count, f"an array [fields, times, ...] of {field_count} fields")
    reference["error_estimate"].as_magnitude()
    reference["seconds"].as_number(0)
    reference["hardware"].as_type(str)


def _validate_timing_result(timing: RecordEntry) -> None:
    durations = [duration.as_number(0) for duration in timing["seconds"].as_list()]
    _validate_magnitudes(timing["errors"], len(durations))
    timing["hardware"].as_type(str)
    timing["finished"].as_type(bool)


def _validate_fit_record(fit_record: RecordEntry) -> None:
    if fit_record.get("estimates").is_present:  # a list of knots for each unknown
        for name in fit_record["estimates"].as_type(dict):
            estimates = [entry.as_number() for entry in fit_record["estimates"][name].as_list()]
            _validate_magnitudes(fit_record["errors"][name], len(estimates))
    else:
        for name in fit_record["constants"].as_type(dict):
            fit_record["constants"][name].as_number()
            fit_record["standard_errors"][name].as_magnitude()
    fit_record["seconds"].as_number(0)
    fit_record["hardware"].as_type(str)


VALIDATORS: dict[str, Callable[[RecordEntry], None]] = {
    "solution": _validate_solution,
    "checkpoint": _validate_checkpoint,
    "reference": _validate_reference,
    "lap": _validate_timing_result,
    "finding": _validate_fit_record,
}
