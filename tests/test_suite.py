"""The standard problems, their integral quantities, and the storage of systems and of runs that do not converge."""

import math
from dataclasses import replace

import numpy as np
import pytest

import stfe
from stfe import standard_problems
from stfe.lab import bench, phase_field, suite
from stfe.lab.grid_field import tabulate_field
from stfe.lab.literature import PUBLISHED_RESULTS
from stfe.lab.runner.regression import check_regression

pytestmark = pytest.mark.quick

SYSTEM = stfe.Problem(
    {"a": "0.1*laplace(a)", "b": "1e-6*a"}, {"x": (0, 1)}, "neumann", {"a": "cos(pi*x)", "b": 0}, t_end=1
)
SYSTEM_SOLUTION = {"a": "exp(-0.1*pi**2*t)*cos(pi*x)", "b": "1e-5/pi**2*(1 - exp(-0.1*pi**2*t))*cos(pi*x)"}


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STFE_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("STFE_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize("name", ["wave", "pfhub_7a"])
def test_exact_solution_satisfies_its_equation_and_initial_condition(name):
    benchmark = suite.BENCHMARKS[name]
    problem = benchmark.build_problem()
    exact = stfe.Exact(problem, benchmark.exact)
    generator = np.random.default_rng(0)
    points = {axis: generator.uniform(*interval, 200) for axis, interval in problem.domain.items()}
    for field, rhs in problem.rhs_by_field.items():
        assert exact.evaluate(f"d_dt({field}) - ({rhs})", t=0.7, **points) == pytest.approx(0, abs=1e-10)
        assert exact.evaluate(f"{field} - ({problem.initial_by_field[field]})", t=0, **points) == pytest.approx(0)


def test_nucleation_equation_is_the_gradient_flow_of_its_energy():
    ramp = stfe.Exact(standard_problems.pfhub_8a(), "x")  # d_dx is then the derivative with respect to phi
    formula = f"{ramp.problem.rhs['phi']} + d_dx(bulk_energy)"
    assert ramp.evaluate(formula, x=np.linspace(0, 1, 9), y=0, t=0) == pytest.approx(0, abs=1e-13)


def test_integrals_match_closed_forms():
    exact = stfe.Exact(standard_problems.cahn_hilliard_2d(), "t + sin(pi*x)*cos(2*pi*y)")
    times, mean, energy = phase_field.compute_integrals(tabulate_field(exact, 17), "u**2", 3.0)
    assert mean == pytest.approx(times)
    assert energy == pytest.approx(4 * times**2 + 1 + 3 / 2 * 5 * math.pi**2)
    shifted = stfe.Exact(standard_problems.pfhub_7a(), "exact + t*sin(2*pi*x)")
    assert phase_field.compute_l2_error(shifted, 2) == pytest.approx(1)


def test_stored_reference_keeps_each_field_within_its_own_tolerance():
    bench.Lab().get_reference(SYSTEM, tol=1e-5, point_count=21)
    truth = bench.Lab().get_reference(SYSTEM, tol=1e-5, point_count=21)
    assert truth.values.shape == (2, 201, 21)
    assert stfe.error(truth, SYSTEM_SOLUTION, 21) < 1e-5
    with pytest.raises(ValueError, match="only on the test grid"):
        truth.evaluate("d_dx(a)", x=0.5, t=1)


@pytest.mark.parametrize("window_count", [0, 1])
def test_run_that_does_not_converge_is_stored_with_its_reason(window_count, monkeypatch):
    best = None
    if window_count:
        solution = stfe.solve(SYSTEM, recipe=stfe.Precise(steps=2, windows=3))
        best = replace(solution, model=solution.model.truncate(window_count))

    def raise_timeout(*arguments, **options):
        raise stfe.NotConverged("max_seconds ran out.", stfe.FailureReason.TIMEOUT, solution=best)

    def run_lab(max_seconds):
        return bench.Lab().run(SYSTEM, reference_tol=1e-4, reference_point_count=21, max_seconds=max_seconds)

    reported = []
    monkeypatch.setattr(bench, "solve", raise_timeout)
    monkeypatch.setattr(bench, "display", lambda data, raw, metadata: reported.append(metadata["stfe"]["run"]))
    trained, loaded = run_lab(5), run_lab(5)
    assert (trained.loaded, loaded.loaded, run_lab(6).loaded) == (False, True, False)
    assert f"NOT CONVERGED (timeout; reached t = {window_count / 3:.3g} of 1)" in loaded.budget_label
    assert (suite.plot_result(loaded) is not None) == bool(window_count)
    with pytest.raises(stfe.NotConverged):
        run_lab(None)

    bench.report({"run": trained})
    bench.report({"run": loaded})
    new, stored = reported
    assert stored["error"] == (pytest.approx(stfe.error(best, SYSTEM_SOLUTION, 21), rel=0.1) if best else None)
    assert check_regression(stored, None) is None and check_regression(new, stored) is None
    converged = {"error": 1e-5, "settings": stored["settings"]}
    assert check_regression(new, converged) == "did not converge (timeout)"


@pytest.mark.parametrize(
    ("relative_error", "t_reached", "t_end", "expected"),
    [
        (1e-7, 1, 1, ["published", "stfe"]),
        (1e-4, 1, 1, ["published", "published"]),
        (1e-7, 0.5, 1, ["published", "published"]),
        (1e-7, 0.5, 0.5, ["not comparable", "not comparable"]),
    ],
)
def test_comparison_credits_only_a_complete_run_of_the_standard_problem(relative_error, t_reached, t_end, expected):
    class ScaledSolution(stfe.Exact):
        settings = {"tol": 1e-7, "recipe": {"name": "Precise"}}
        seconds, hardware = 1.0, "CPU"

    ScaledSolution.t_reached = t_reached
    problem, formulas = standard_problems.wave(t_end=t_end), standard_problems.WAVE_SOLUTION
    solution = ScaledSolution(problem, formulas | {"v": f"(1 + {relative_error})*{formulas['v']}"})
    table = suite.tabulate_comparison({"wave": bench.Result(solution, stfe.Exact(problem, formulas), True)})
    assert [row[-1] for row in table.rows[1:]] == expected


def test_references_are_ten_times_as_accurate_as_their_runs():
    assert PUBLISHED_RESULTS.keys() <= suite.BENCHMARKS.keys()
    coarse = {name for name, item in suite.BENCHMARKS.items() if (item.reference_tol or 0) > 0.1000001 * item.tol}
    assert not coarse
