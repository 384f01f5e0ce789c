"""The search of `fit`, with `solve` replaced by an exact formula plus a smooth error of the permitted size."""

from dataclasses import dataclass

import numpy as np
import pytest
from numpy import cos, exp, pi

import stfe
from stfe import FailureReason, solver
from stfe.inverse import reduced_space
from stfe.util.arrays import compute_error_scale, compute_rms

pytestmark = pytest.mark.quick

UNIT_INTERVAL = {"x": (0, 1)}
DECAY = stfe.Problem("d*laplace(u) - k*u", UNIT_INTERVAL, "neumann", "1 + cos(pi*x)", 1, {"d": 0.2, "k": 1})
WAVE = stfe.Problem("d*laplace(u)", UNIT_INTERVAL, "neumann", "1 + cos(k*pi*x)/2", 1, {"d": 0.01, "k": 2})
LONG_DECAY = stfe.Problem("d*laplace(u) - k*u", UNIT_INTERVAL, "neumann", "1 + cos(pi*x)", 10, {"d": 0.1, "k": 1.1})


def evaluate_decay(x, t, d=0.1, k=0.5):
    return exp(-k * t) * (1 + exp(-d * pi**2 * t) * cos(pi * x))


def evaluate_wave(x, t, d=0.01, k=4):
    return 1 + exp(-d * (k * pi) ** 2 * t) * cos(k * pi * x) / 2


def draw_samples(formula, noise, sample_count=200, times=(0, 1), **constants):
    generator = np.random.default_rng(0)
    x, t = generator.uniform(0, 1, sample_count), generator.uniform(*times, sample_count)
    return {"x": x, "t": t, "u": formula(x, t, **constants) + generator.normal(0, noise, sample_count)}


@dataclass
class FormulaSolution:
    problem: stfe.Problem
    formula: object
    settings: dict
    phase: float = 0.0

    def __post_init__(self):
        self.t_reached, self.error_estimate = self.problem.t_end, 0.4 * self.settings["tol"]
        u = self.formula(*np.ix_(np.linspace(0, 1, 41), np.linspace(0, self.t_reached, 41)), **self.problem.constants)
        self.error_rms = self.error_estimate * compute_error_scale(compute_rms(u), np.ptp(u))

    def __call__(self, x, t):
        error = 2**0.5 * self.error_rms * cos(2 * x + 3 * t / self.t_reached + self.phase)
        return self.formula(x, t, **self.problem.constants) + error

    def estimate_at(self, t):
        return np.full_like(t, self.error_estimate)


@pytest.fixture
def replace_solver(monkeypatch):
    """Return a function that installs the stub of `solve`, and returns the list of problems that it is called with.

    `on_solve(problem, tol, index)` may raise, as `solve` would.
    """

    def install(formula, on_solve=lambda problem, tol, index: None):
        problems = []

        def solve(problem, tol, **options):
            problems.append(problem)
            on_solve(problem, tol, len(problems) - 1)
            return FormulaSolution(problem, formula, {"tol": tol}, 2.4 * len(problems))

        def perturb_solution(solution, perturbed_problems):
            return [FormulaSolution(problem, formula, {"tol": 0}) for problem in perturbed_problems]

        monkeypatch.setattr(solver, "solve", solve)
        monkeypatch.setattr(reduced_space, "compute_perturbed_solutions", perturb_solution)
        return problems

    return install


def assert_recovers(fitted, max_relative_error, **expected):
    for name, value in expected.items():
        assert abs(abs(fitted.constants[name]) - value) < 3 * fitted.standard_errors[name]
        assert fitted.standard_errors[name] < max_relative_error * value


@pytest.mark.parametrize(("guess", "noise"), [(1.1, 1e-5), (2, 1e-6), (0.3, 1e-5)])
def test_samples_far_below_the_scale_of_u_are_resolved(replace_solver, guess, noise):
    replace_solver(evaluate_decay)
    fitted = stfe.fit(LONG_DECAY.at(k=guess), draw_samples(evaluate_decay, noise, times=(8, 10), k=1), ["k"])
    assert_recovers(fitted, 1e-3, k=1)
    assert fitted.noise == pytest.approx(noise, rel=0.2)


@pytest.mark.parametrize("guess", [0.5, 1.1, 2])
def test_tol_above_the_sample_magnitude_raises_with_a_sufficient_tol(replace_solver, guess):
    replace_solver(evaluate_decay)
    samples = draw_samples(evaluate_decay, 1e-5, times=(8, 10), k=1)
    with pytest.raises(stfe.NotConverged, match="Pass tol=") as raised:
        stfe.fit(LONG_DECAY.at(k=guess), samples, ["k"], tol=1e-2)
    assert raised.value.reason is FailureReason.UNRESOLVED
    advised_tol = float(str(raised.value).split("Pass tol=")[1].split()[0])
    assert_recovers(stfe.fit(LONG_DECAY.at(k=guess), samples, ["k"], tol=advised_tol), 1e-2, k=1)


@pytest.mark.parametrize("tol", [0.1, 1e-2, 1e-4, 1e-6])
def test_standard_errors_cover_the_solver_error_of_exact_samples(replace_solver, tol):
    replace_solver(evaluate_decay)
    assert_recovers(stfe.fit(DECAY, draw_samples(evaluate_decay, 0), ["d", "k"], tol=tol), 5 * tol, d=0.1, k=0.5)


@pytest.mark.parametrize(
    ("wave_number", "sample_count", "names"), [(4, 200, "k"), (7, 200, "k"), (4, 15, "k"), (5, 200, "dk")]
)
def test_fit_escapes_a_local_minimum(replace_solver, wave_number, sample_count, names):
    replace_solver(evaluate_wave)
    assert_recovers(
        stfe.fit(WAVE, draw_samples(evaluate_wave, 0.01, sample_count, k=wave_number), list(names)), 0.01, k=wave_number
    )


def test_fit_escapes_a_local_minimum_with_a_small_discrepancy(replace_solver):
    def evaluate_wave_with_trend(x, t, **constants):
        return 20 * x + evaluate_wave(x, t, **constants)

    replace_solver(evaluate_wave_with_trend)
    assert_recovers(stfe.fit(WAVE, draw_samples(evaluate_wave_with_trend, 0.01), ["k"]), 0.01, k=4)


def test_wrong_equation_is_a_misfit(replace_solver):
    replace_solver(evaluate_decay)
    with pytest.raises(stfe.NotConverged, match="No constants that were tried explain") as raised:
        stfe.fit(DECAY.at(k=0), draw_samples(evaluate_decay, 0.01), ["d"])
    assert (raised.value.reason, raised.value.t) == (FailureReason.MISFIT, None)
    assert f"d={raised.value.solution.problem.constants['d']:.7g}" in str(raised.value)


def test_mild_discrepancy_is_covered_by_the_standard_errors(replace_solver):
    replace_solver(evaluate_decay)
    samples = draw_samples(evaluate_decay, 0.002, 2000)
    samples["u"] += 0.03 * samples["t"] * np.sin(5 * samples["x"])
    assert_recovers(stfe.fit(DECAY, samples, ["d", "k"]), 0.1, d=0.1, k=0.5)


def test_explained_samples_cause_no_restarts(replace_solver):
    problems = replace_solver(evaluate_decay)
    stfe.fit(DECAY, draw_samples(evaluate_decay, 0.01), ["d", "k"])
    assert len(problems) < 10


@pytest.mark.parametrize("guess", [{"d": 100, "k": 50}, {"d": 3, "k": -2}, {"d": 1e-4, "k": 0}, {"d": 0, "k": 1}])
def test_distant_guess_never_steps_to_backward_diffusion(replace_solver, guess):
    replace_solver(evaluate_decay)
    assert_recovers(stfe.fit(DECAY.at(**guess), draw_samples(evaluate_decay, 0.01), ["d", "k"]), 0.02, d=0.1, k=0.5)


def test_minimum_at_the_limit_of_validity_is_returned(replace_solver):
    replace_solver(evaluate_decay)
    fitted = stfe.fit(DECAY, draw_samples(evaluate_decay, 0.01, d=-1e-4), ["d", "k"])
    assert_recovers(fitted, 0.02, k=0.5)
    assert 0 <= fitted.constants["d"] < 3 * fitted.standard_errors["d"] < 3e-3


def test_minimum_beyond_the_limit_of_validity_fails_as_stagnation(replace_solver):
    replace_solver(evaluate_decay)
    with pytest.raises(stfe.NotConverged, match="limit of its valid range") as raised:
        stfe.fit(DECAY, draw_samples(evaluate_decay, 0.01, d=-0.005), ["d", "k"])
    assert raised.value.reason is FailureReason.STAGNATION


@pytest.mark.parametrize("error", [ValueError("invalid"), stfe.NotConverged("blow-up", FailureReason.BLOW_UP, 0.5)])
@pytest.mark.parametrize("failing_index", range(1, 6))
def test_failure_at_a_trial_point_is_not_raised(replace_solver, error, failing_index):
    def fail_once(problem, tol, index):
        if index == failing_index:
            raise error

    replace_solver(evaluate_decay, fail_once)
    assert_recovers(stfe.fit(DECAY, draw_samples(evaluate_decay, 0.01), ["d", "k"]), 0.02, d=0.1, k=0.5)


def test_unsolvable_guess_keeps_its_reason_and_time(replace_solver):
    def raise_blow_up(problem, tol, index):
        raise stfe.NotConverged("It blows up.", FailureReason.BLOW_UP, 0.1)

    replace_solver(evaluate_decay, raise_blow_up)
    with pytest.raises(stfe.NotConverged, match="initial guess d=0.2. It blows up") as raised:
        stfe.fit(DECAY, draw_samples(evaluate_decay, 0.01), ["d"])
    assert (raised.value.reason, raised.value.t) == (FailureReason.BLOW_UP, 0.1)


def test_unreachable_tol_raises_with_a_reachable_one(replace_solver):
    def limit_tol(problem, tol, index):
        if tol < 2e-5:
            raise stfe.NotConverged("Errors grow.", FailureReason.AMPLIFICATION)

    replace_solver(evaluate_decay, limit_tol)
    samples = draw_samples(evaluate_decay, 0)
    with pytest.raises(stfe.NotConverged, match="Pass tol=") as raised:
        stfe.fit(DECAY, samples, ["d", "k"])
    assert raised.value.reason is FailureReason.AMPLIFICATION
    advised_tol = float(str(raised.value).split("Pass tol=")[1].split(",")[0])
    assert_recovers(stfe.fit(DECAY, samples, ["d", "k"], tol=advised_tol), 0.05, d=0.1, k=0.5)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), stfe.NotConverged("timeout", FailureReason.TIMEOUT)])
def test_interrupt_or_timeout_carries_the_best_accepted_solution(replace_solver, error):
    def interrupt_restarts(problem, tol, index):
        if problem.constants["k"] == pytest.approx(2 / 1.3**3):
            raise error

    problems = replace_solver(evaluate_wave, interrupt_restarts)
    with pytest.raises(type(error)) as raised:
        stfe.fit(WAVE, draw_samples(evaluate_wave, 0.01), ["k"])
    best = raised.value.solution.problem
    assert best.constants["k"] == pytest.approx(1.8, abs=0.15) and best.t_end == 1 and best != problems[-2]
    if isinstance(error, stfe.NotConverged):
        assert raised.value.reason is FailureReason.TIMEOUT and f"k = {best.constants['k']:.7g}" in str(raised.value)
