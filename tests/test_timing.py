"""The measurements and tables of the work-precision benchmark. No test here depends on a speed."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from known import build_known_problem

import stfe
from stfe.lab.bench import Lab
from stfe.lab.timing import measurement, scimba_baseline, work_precision
from stfe.lab.timing.measurement import BenchmarkCase, TimingResult


def test_timing_records_the_error_of_solve_and_is_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("STFE_CACHE", str(tmp_path))
    problem, exact = build_known_problem("robin")
    case = BenchmarkCase(problem, stfe.Precise(), 1e-2, seed=3)
    truth = stfe.Exact(problem, exact)
    timing = Lab().get_timing(case, truth)
    expected_error = stfe.error(stfe.solve(problem, 1e-2, seed=3), exact)
    assert timing.converged
    assert timing.errors == [pytest.approx(expected_error, rel=0.01)]
    assert Lab().get_timing(case, truth) == timing


def test_baseline_comparison_uses_the_largest_time_and_error_over_seeds():
    def build_timings(*final_values):
        return [TimingResult({}, [seconds], [error], "") for seconds, error in final_values]

    results = {
        work_precision.BASELINE_LABEL: {None: build_timings((900, 2e-2))},
        work_precision.PRECISE: {
            2e-2: build_timings((1, 1e-2), (3, 1e-3)),
            2e-6: build_timings((9, 1e-7), (9, float("nan"))),
        },
    }
    _, loosest, tightest = work_precision.compare_with_baseline(results).rows
    assert loosest[1:] == ["1.00e-02", "3.0", "300", "2"]
    assert tightest[1:] == ["nan", "9.0", "100", "nan"]


def test_scimba_comparison_uses_the_first_time_at_each_error():
    baseline = TimingResult({}, [10, 20, 30, 40, 50], [1e-2, 9e-5, 2e-4, 1.26e-5, 1.26e-5], "")
    precise = {tol: [TimingResult({}, [seconds], [tol / 2], "") for seconds in (1, 2)] for tol in (1e-4, 1.2e-5)}
    results = {work_precision.SCIMBA_LABEL: {None: [baseline]}, work_precision.PRECISE: precise}
    rows = work_precision.compare_with_scimba(results).rows
    assert [(row[1], row[-1]) for row in rows] == [("20", "10.0"), ("40", "20.0"), ("50", "25.0")]


@pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity")
def test_core_restriction_is_inherited_and_then_undone():
    cores = os.sched_getaffinity(0)
    with measurement.restrict_to_one_core():
        assert subprocess.check_output([sys.executable, "-c", "import os; print(os.process_cpu_count())"]) == b"1\n"
    assert os.sched_getaffinity(0) == cores


@pytest.mark.skipif(not find_spec("scimba_jax"), reason="scimba is not installed")
def test_scimba_satisfies_the_conditions_of_its_problem():
    ((_, snapshot),) = measurement.run_in_subprocess(scimba_baseline.train_network, 0, 1e-9)
    assert snapshot(x=[-1, 1], t=0.7) == pytest.approx(-1)
    assert snapshot(x=0.25, t=0) == pytest.approx(0.25**2 / 2**0.5)


def test_baseline_satisfies_the_conditions_of_its_problem():
    """Its hard constraints are those of `build_problem`. DeepXDE sets global state, so it runs in a subprocess."""
    script = """
import importlib.util, sys
if not importlib.util.find_spec("deepxde"): sys.exit(3)
from stfe.lab.timing import deepxde_baseline
(_, early), *_, (_, late) = deepxde_baseline.train_network(0, adam_step_count=5, use_lbfgs=False)
assert abs(late(x=[-1, 1], t=0.7) + 1).max() < 1e-6 and abs(late(x=0.25, t=0) - 0.25**2 / 2**0.5) < 1e-6
assert early(x=0.2, t=1) != late(x=0.2, t=1)
"""
    exit_status = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1]).returncode
    if exit_status == 3:
        pytest.skip("DeepXDE is not installed")
    assert exit_status == 0
