"""`fit` with unknown functions: the smoothing on direct observations of a spline, and one complete fit."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy.interpolate import CubicSpline

import stfe
from stfe import solver
from stfe.inverse.smoothing import FunctionSmoother
from stfe.inverse.tangent import compute_changes
from stfe.inverse.unknowns import Unknowns

UNIT_INTERVAL = {"x": (0, 1)}
KNOTS = np.linspace(0, 1, 16)
POINTS = np.linspace(0, 1, 100)
BASIS = CubicSpline(KNOTS, np.eye(16))  # the spline of each knot
ONES = stfe.Samples(np.ones(16), x=KNOTS)
SOURCE = stfe.Problem(
    "laplace(u) + a*f(x) + g(x)", UNIT_INTERVAL, "neumann", 0, 1, {"a": 1}, functions={"f": ONES, "g": ONES}
)
X, T = np.random.default_rng(0).uniform(0, 1, (2, 300))


def linearize(names, residual, jacobian, min_noise=0.0):
    is_reached = dict.fromkeys(names, np.ones(16, bool))
    return FunctionSmoother(Unknowns(names, SOURCE), SOURCE, is_reached).build_linearization(
        residual, jacobian, min_noise
    )


@pytest.mark.quick
@pytest.mark.parametrize(("truth", "max_error_ratio"), [(1 + KNOTS**2, 0.5), (1 + np.sin(12 * KNOTS), 1)])
def test_smoothing_adapts_to_the_function_and_its_bands_cover_it(truth, max_error_ratio):
    generator, jacobian = np.random.default_rng(0), BASIS(POINTS)
    errors, unsmoothed_errors, z_scores = [], [], []
    for _ in range(15):
        noise = generator.normal(0, 0.05, len(POINTS))
        fit = linearize(["f"], jacobian @ (1 - truth) - noise, jacobian)
        errors.append(1 + fit.compute_step() - truth)
        unsmoothed_errors.append(np.linalg.lstsq(jacobian, noise)[0])
        z_scores.append(errors[-1] / 0.05 / np.hypot(np.linalg.norm(fit.influence, axis=0), fit.unit_penalty_errors))
    assert np.linalg.norm(errors) < max_error_ratio * np.linalg.norm(unsmoothed_errors)
    assert np.mean(np.abs(z_scores) < 1.96) > 0.9 and np.std(z_scores) > 0.7


@pytest.mark.quick
def test_residual_within_the_solver_error_does_not_make_a_function_rough():
    jacobian = BASIS(POINTS)
    error = jacobian @ (0.01 * (-1.0) ** np.arange(16))
    rough, smooth = (linearize(["f"], error, jacobian, norm).compute_step() for norm in (0, np.linalg.norm(error)))
    assert np.abs(np.diff(smooth, 3)).max() < 0.01 * np.abs(np.diff(rough, 3)).max()


@pytest.mark.quick
def test_additive_constant_of_a_potential_stays_at_the_initial_guess():
    truth, jacobian = np.sin(3 * KNOTS), BASIS(POINTS, 1)
    fit = linearize(["f"], -jacobian @ truth + np.random.default_rng(0).normal(0, 0.01, 100), jacobian)
    assert fit.compute_step() == pytest.approx(truth - truth.mean(), abs=2e-3)
    assert fit.unit_penalty_errors.max() < 1 and not fit.non_identifiable_groups


@pytest.mark.quick
def test_factor_of_a_function_is_non_identifiable_and_takes_no_step_against_it():
    f, g = BASIS(POINTS), BASIS(POINTS) * np.cos(150 * POINTS)[:, None]
    noise = np.random.default_rng(0).normal(0, 0.01, 100)
    fit = linearize(["a", "f", "g"], noise - 0.2 * f.sum(1), np.column_stack([f.sum(1), f, g]))
    assert fit.non_identifiable_groups == [[0, 1]]
    assert fit.compute_step()[:17] == pytest.approx(0.1, abs=0.01)


@pytest.mark.quick
def test_diffusivity_is_logarithmic_and_a_periodic_function_has_one_parameter_for_both_ends():
    functions = {"k": ONES, "f": ONES}
    problem = stfe.Problem("d_dx(k(x)*d_dx(u)) + f(x)", UNIT_INTERVAL, "periodic", 0, 1, functions=functions)
    unknowns = Unknowns(["k", "f"], problem)
    assert unknowns.sizes == [15, 15]
    stepped = unknowns.apply_step(problem, np.tile(np.r_[-0.5, np.zeros(14)], 2))
    assert stepped.functions["k"].values[[0, 1, -1]] == pytest.approx(np.exp([-0.5, 0, -0.5]))
    assert stepped.functions["f"].values[[0, 1, -1]] == pytest.approx([0.5, 1, 0.5])


@pytest.mark.quick
def test_guess_with_a_step_loses_its_slope_limiter_so_that_a_zero_step_changes_nothing():
    unknowns = Unknowns.from_problem(["f"], SOURCE.at(f=stfe.Samples(1.0 * (KNOTS > 0.5), x=KNOTS)))
    assert unknowns.apply_step(unknowns.initial_problem, np.zeros(16)) == unknowns.initial_problem


@pytest.mark.quick
def test_roughness_of_a_function_of_two_arguments_vanishes_only_for_quadratics():
    x, t = np.array([0, 0.1, 0.3, 0.6, 1]), np.linspace(0, 1, 4)
    problem = replace(SOURCE, rhs="f(x, t)", functions={"f": stfe.Samples(np.outer(x**2, t**2), x=x, t=t)})
    grid = Unknowns(["f"], problem).grids["f"]
    assert grid.difference_matrix @ grid.get_parameters(problem) == pytest.approx(0, abs=1e-10)
    assert np.linalg.matrix_rank(grid.difference_matrix) == 20 - 9


@pytest.fixture(scope="module")
def decay_fit():
    """A fit of f(u) = -u/2 and of d = 0.1, for a solution between 0.4 and 1.5."""
    guess = stfe.Samples(np.full(9, -0.3), u=np.linspace(-0.5, 2.5, 9))
    problem = stfe.Problem(
        "d*laplace(u) + f(u)", UNIT_INTERVAL, "neumann", "1 + cos(pi*x)/2", 1, {"d": 0.13}, functions={"f": guess}
    )
    u = np.exp(-T / 2) * (1 + np.exp(-0.1 * np.pi**2 * T) * np.cos(np.pi * X) / 2)
    samples = {"x": X, "t": T, "u": np.random.default_rng(1).normal(u, 0.01)}
    return stfe.fit(problem, samples, ["f", "d"], tol=3e-3), samples


def test_reaction_is_recovered_where_there_are_data_and_is_marked_elsewhere(decay_fit):
    fitted, _ = decay_fit
    function, errors = fitted.functions["f"], fitted.standard_errors["f"]
    is_reached = np.isin(np.arange(9), [3, 4, 5])
    assert np.isnan(function.values[[0, 1, 6, 7, 8]]).all() and np.array_equal(
        np.isnan(function.values), np.isinf(errors)
    )
    deviations = abs(function.values + function.coordinates["u"] / 2)[is_reached]
    assert (deviations < 3 * errors[is_reached]).all() and errors[4] < 0.04
    assert abs(fitted.constants["d"] - 0.1) < 3 * fitted.standard_errors["d"]
    assert fitted.solution.problem.at(f=function) == fitted.solution.problem
    assert "of 9 knots" in repr(fitted) and "Function f" in fitted._repr_html_()


def test_changes_under_a_function_and_a_constant_match_the_reference_solver(decay_fit):
    solution = decay_fit[0].solution
    unknowns = Unknowns(["d", "f"], solution.problem)
    steps = np.eye(10)[[0, 5]]
    problems = [unknowns.apply_step(solution.problem, 1e-5 * step) for step in steps]
    actual = compute_changes(solution, problems, {"x": X, "t": np.ceil(2 * T) / 2})["u"] / 1e-5
    base, *perturbed = (
        stfe.reference(unknowns.apply_step(solution.problem, 3e-3 * step), 1e-5)(x=X, t=np.ceil(2 * T) / 2)
        for step in (0, *steps)
    )
    expected = (np.array(perturbed) - base) / 3e-3
    assert (np.linalg.norm(actual - expected, axis=1) < 0.03 * np.linalg.norm(expected, axis=1)).all()


def test_potential_has_small_standard_errors_despite_its_additive_constant(decay_fit):
    fitted, samples = decay_fit
    knots = np.linspace(0.5, 1.5, 25)
    problem = replace(fitted.solution.problem, rhs="d*laplace(u) + d_du(f(u))")
    fitted = stfe.fit(problem.at(d=0.1, f=stfe.Samples(-(knots**2) / 4, u=knots)), samples, ["f"], tol=1e-2)
    errors = fitted.standard_errors["f"]
    assert np.isfinite(errors[2:-2]).all() and errors[2:-2].max() < 0.02
    assert fitted.functions["f"].values[2:-2] == pytest.approx(-(knots[2:-2] ** 2) / 4, abs=0.02)


def test_saved_fit_loads_with_its_errors_and_its_solution(decay_fit, tmp_path):
    fitted, path = decay_fit[0], tmp_path / "fit.stfe"
    fitted.save(path)
    loaded = stfe.Fitted.load(path)
    assert repr(loaded) == repr(fitted) and loaded.functions == fitted.functions and loaded.seconds == fitted.seconds
    assert np.array_equal(loaded.standard_errors["f"], fitted.standard_errors["f"])
    assert stfe.load(path)(x=0.3, t=0.7) == loaded.solution(x=0.3, t=0.7) == fitted.solution(x=0.3, t=0.7)
    fitted.solution.save(path)
    with pytest.raises(ValueError, match="without a fit"):
        stfe.Fitted.load(path)


def test_timeout_carries_the_best_estimates_with_errors_that_include_the_remaining_step(decay_fit, monkeypatch):
    fitted, samples = decay_fit
    solutions = [fitted.solution]

    def solve_once(problem, tol, **options):
        if not solutions:
            raise stfe.NotConverged("timeout", stfe.FailureReason.TIMEOUT)
        return solutions.pop()

    monkeypatch.setattr(solver, "solve", solve_once)
    late_samples = {name: column[T > 0.6] for name, column in samples.items()}
    late_samples["u"] = late_samples["u"] + 0.05 * np.cos(np.pi * late_samples["x"])
    with pytest.raises(stfe.NotConverged, match=r"in `.fitted`, are d = .* ± ") as raised:
        stfe.fit(fitted.solution.problem, late_samples, ["d"])
    best = pickle.loads(pickle.dumps(raised.value)).fitted
    assert best.constants == fitted.constants and best.standard_errors["d"] > 0.02


@pytest.mark.quick
@pytest.mark.parametrize(
    ("changes", "unknown", "message"),
    [
        ({"rhs": "laplace(u) + f(x)"}, ["g"], "No formula depends on g"),
        ({}, ["ff"], "not a constant or a function.*Did you mean 'f'"),
        ({"initial": None}, ["f"], "initial=None with an unknown function"),
        ({"functions": {"f": stfe.Samples(X, x=X), "g": ONES}}, ["f"], "300 knots; the limit is 100"),
        ({}, ["a", "f", "g"], "20 samples cannot determine 33 constants and knots"),
    ],
)
def test_invalid_unknown_function_is_rejected_with_its_cause(changes, unknown, message):
    with pytest.raises(ValueError, match=message):
        stfe.fit(replace(SOURCE, **changes), {"x": X[:20], "t": T[:20], "u": X[:20]}, unknown)
