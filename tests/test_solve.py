"""`solve` with both recipes: accuracy, error estimates, checkpoints, reproducibility and invalid arguments."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from known import KNOWN, build_known_problem

import stfe
from stfe.adaptive import initialization
from stfe.adaptive.error_budget import ErrorBudget
from stfe.adaptive.point_set import CollocationPointSet
from stfe.adaptive.window_trainer import WindowTrainer
from stfe.pinn.loss import WindowLoss
from stfe.pinn.model import Model
from stfe.pinn.trainer import create_window
from stfe.util.run_config import RunConfig

CPU = torch.device("cpu")
HEAT = stfe.Problem("0.1*laplace(u)", {"x": (0, 1)}, "neumann", "cos(pi*x)", 1)
HEAT_SOLUTION = "exp(-0.1*pi**2*t)*cos(pi*x)"
SMALL_RECIPE = stfe.Paper(width=16, depth=2, rbfs=10, epochs=4, steps_per_epoch=10, windows=2)


def is_within_factor_of_3(estimate, error):
    return error / 3 < estimate < 3 * error


def have_same_parameters(first, second):
    return all(
        torch.equal(first_window.theta, second_window.theta)
        for first_window, second_window in zip(first.model.windows, second.model.windows, strict=True)
    )


@pytest.mark.parametrize("name", KNOWN)
def test_error_is_within_tolerance(name):
    problem, exact = build_known_problem(name)
    tol = (1e-5, 1e-4, 1e-3)[problem.dim - 1]
    solution = stfe.solve(problem, tol)
    error = stfe.error(solution, exact)
    assert error < tol
    # The estimate includes the truncation of the lifting function, up to tol/15, which decays before the test times.
    assert error / 3 < solution.error_estimate < 3 * error + tol / 15


def test_benchmark_requires_second_pass():
    problem = stfe.experiments.benchmark()
    solution = stfe.solve(problem, 1e-4)
    error = stfe.error(solution, stfe.reference(problem, 1e-7))
    assert error < 1e-4
    assert solution.error_estimate == pytest.approx(error, rel=0.3)
    assert solution.history[-1]["sweep"] > 0
    for t1 in (window.t1 for window in solution.model.windows[:-1]):
        assert np.ptp(solution(x=0.3, t=[t1 - 1e-12, t1 + 1e-12])) < 1e-10


def test_shortening_a_window_resets_its_gain(monkeypatch):
    """Every window longer than 0.3 gets an error increment that training cannot reduce."""
    compute_error_increment = ErrorBudget.compute_error_increment

    def penalize_long_windows(budget, before, after):
        if after.model.windows[-1].length > 0.3:
            return 1e3 * budget.target_error
        return compute_error_increment(budget, before, after)

    monkeypatch.setattr(ErrorBudget, "compute_error_increment", penalize_long_windows)
    solution = stfe.solve(replace(HEAT, t_end=0.7), 3e-2, max_seconds=60)
    assert stfe.error(solution, HEAT_SOLUTION) < 3e-2
    assert max(window.length for window in solution.model.windows) <= 0.3
    assert len(set(solution.column("parameters"))) == 1  # no network was widened


@pytest.mark.parametrize(
    ("rhs", "exact"),
    [
        ("0.1*laplace(u) - u", "exp(-t)*(0.05*exp(-0.1*pi**2*t)*cos(pi*x) + exp(-3.6*pi**2*t)*cos(6*pi*x))"),
        ("laplace(u) + u", "exp(t)*(0.5 + exp(-4*pi**2*t)*cos(2*pi*x))"),
    ],
)
def test_smoothed_features_stay_bounded_for_a_rapidly_decaying_initial_state(rhs, exact):
    solution = stfe.solve(replace(HEAT, rhs=rhs, initial=re.sub(r"\bt\b", "0", exact)), 1e-3, max_seconds=90)
    assert stfe.error(solution, exact) < 1e-3
    first_window, x = solution.model.windows[0], HEAT.geometry.build_uniform_grid(101).to(solution.device)
    for t in (1e-3, 1e-2, 1e-1):
        times = torch.full_like(x[:, 0], t)
        input_jets = solution.model.compute_input_jets(first_window, x, times, None, HEAT.equation.layout)
        assert input_jets[0, 1:].abs().max() < 4


@pytest.mark.quick
def test_first_window_is_short_for_a_large_variable_diffusivity():
    exact = "exp(-pi**2*(t + t**2))*cos(pi*x)"
    solution = stfe.solve(replace(HEAT, rhs="(1 + 2*t)*laplace(u)"), 1e-2)
    assert stfe.error(solution, exact) < 1e-2
    assert solution.model.windows[0].length < 1 / np.pi**2  # the decay time of the slowest eigenmode


def test_pulse_much_shorter_than_a_window_is_integrated():
    # The pulse has integral 1 and almost compact support.
    pulse = "exp(-((t - 0.7713)/5e-5)**4 - ((x - 0.4)/0.1)**4)/(5e-6*1.8128**2)"
    solution = stfe.solve(replace(HEAT, rhs=f"0.1*laplace(u) + {pulse}", t_end=1), 1e-2, max_seconds=90)
    assert solution.integrate("u", t=[0.7, 1]) == pytest.approx([0, 1], abs=2e-2)


def test_resampling_concentrates_candidates_on_a_short_pulse():
    pulse = "100*exp(-((x - 0.5)/0.02)**2 - ((t - 0.8)/0.004)**2)"
    problem = replace(HEAT, rhs=f"1e-3*laplace(u) + {pulse}", initial=0)
    model = stfe.solve(replace(problem, t_end=0.5), recipe=stfe.Precise(steps=1), device=CPU).model
    first_window = model.windows[0]
    point_set = CollocationPointSet.from_model(replace(model, problem=problem), (1.0,), first_window.encodings, 0, CPU)
    window = initialization.warm_start_window(first_window, 1.0, point_set.state[0], [1.0])
    point_set, window = point_set.prepare_window(window, 1e-3, stfe.Precise().blurs)
    trainer = WindowTrainer(point_set, window, stfe.Precise(), 1e-3, RunConfig(0, CPU).create_generator(0, 1))

    def count_candidates_in_pulse():
        return int(
            ((trainer.candidates.x[:, 0] - 0.5).abs().lt(0.02) & (trainer.candidates.t - 0.8).abs().lt(0.004)).sum()
        )

    initial_count = count_candidates_in_pulse()
    trainer.resample(1.0, 1.0)
    assert count_candidates_in_pulse() > 2 * initial_count
    expected_rms = 100 * (np.pi / 2 * 0.02 * 0.004 / 0.5) ** 0.5
    assert trainer.residual_rms == pytest.approx(expected_rms, rel=0.15)


def test_estimate_detects_a_derivative_jump_that_the_loss_misses():
    problem = stfe.Problem("0.01*laplace(u)", {"x": (-1, 1)}, "periodic", "abs(x - 0.1) + abs(x + 0.1)", 1)
    solution = stfe.solve(problem, recipe=stfe.Precise(steps=20, lift=False, initial_feature=False))
    error = stfe.error(solution, stfe.reference(problem, 1e-5))
    assert solution.history[-1]["loss"] < 1e-8 < 1e-2 < error
    assert is_within_factor_of_3(solution.error_estimate, error)


@pytest.mark.parametrize("ablation", [{"rbfs": 0}, {"initial_feature": False}, {"lift": False}, {"hard_start": False}])
def test_each_component_can_be_disabled(ablation):
    solution = stfe.solve(HEAT, recipe=stfe.Precise(steps=20, windows=2, **ablation))
    error = stfe.error(solution, HEAT_SOLUTION)
    assert error < 1e-3
    assert is_within_factor_of_3(solution.error_estimate, error)


@pytest.mark.parametrize("name", ["periodic advection", "robin"])
def test_paper_recipe_reduces_the_loss_and_estimates_its_error(name):
    problem, exact = build_known_problem(name)
    recipe = stfe.Paper(
        width=24, depth=2, rbfs=10, epochs=6, steps_per_epoch=100, windows=2, learning_rate=1e-2, decay_every=4
    )
    solution = stfe.solve(problem, recipe=recipe, monitor=lambda solution: float(len(solution.model.windows)))
    error = stfe.error(solution, exact)
    assert solution.history[5]["loss"] < solution.history[0]["loss"] / 50
    assert error < 0.5
    assert solution.error_estimate == pytest.approx(error, rel=0.2)
    assert solution.column("error").tolist() == [1] * 6 + [2] * 6


@pytest.mark.quick
def test_paper_loss_matches_u_and_its_time_derivative_between_windows():
    config = RunConfig(0, torch.device("cpu"))
    first, second = (create_window(HEAT, SMALL_RECIPE, k, config.create_generator(k)) for k in (0, 1))
    window_loss = WindowLoss(Model(HEAT).append_window(first), second, SMALL_RECIPE, config)
    rows = window_loss.table[window_loss.draw_batches(config.create_generator())[0]]
    x, t = rows[:, :1].double(), rows[:, 1].double()
    previous_jet = Model(HEAT).append_window(first).evaluate_jet(x, t, HEAT.equation.layout).float()
    shifts = torch.tensor([0.1, 0.5, 0, 0])[:, None, None]
    assert float(window_loss.compute_terms(rows, previous_jet)[2]) == pytest.approx(0, abs=1e-8)
    assert float(window_loss.compute_terms(rows, previous_jet + shifts)[2]) == pytest.approx(
        500 * 0.1**2 + 0.5**2, rel=1e-4
    )


class Interruption(Exception):
    pass


@pytest.mark.parametrize(
    ("options", "call_count"),
    [({"tol": 1e-4}, 1), ({"tol": 1e-4}, 3), ({"recipe": SMALL_RECIPE}, 4), ({"recipe": SMALL_RECIPE}, 6)],
)
def test_interrupted_solve_resumes_to_the_same_result(options, call_count, tmp_path):
    problem = stfe.experiments.hump(t_end=0.3)
    path = tmp_path / "checkpoint"
    interrupted_calls = []

    def interrupt(solution):
        interrupted_calls.append(solution)
        if len(interrupted_calls) > call_count:
            raise Interruption
        return 0

    with pytest.raises(Interruption):
        stfe.solve(problem, checkpoint=path, monitor=interrupt, **options)
    resumed_calls, uninterrupted_calls = [], []
    resumed = stfe.solve(
        problem, checkpoint=path, monitor=lambda solution: resumed_calls.append(solution) or 0, **options
    )
    uninterrupted = stfe.solve(problem, monitor=lambda solution: uninterrupted_calls.append(solution) or 0, **options)
    assert have_same_parameters(resumed, uninterrupted)
    assert len(resumed_calls) == len(uninterrupted_calls) - call_count
    with pytest.raises(ValueError, match="another seed"):
        stfe.solve(problem, checkpoint=path, seed=1, **options)


def test_solve_is_reproducible_and_changes_no_global_setting():
    def get_torch_settings():
        return (
            torch.get_default_dtype(),
            torch.get_num_threads(),
            torch.is_grad_enabled(),
            torch.get_rng_state().tolist(),
        )

    initial_settings = get_torch_settings()
    first, repeated, reseeded = (stfe.solve(HEAT, 1e-3, seed=seed) for seed in (0, 0, 1))
    stfe.solve(HEAT, recipe=SMALL_RECIPE)
    assert get_torch_settings() == initial_settings
    assert initial_settings[0] is torch.float32
    assert have_same_parameters(first, repeated)
    assert not torch.equal(first.model.windows[0].theta, reseeded.model.windows[0].theta)


def test_blow_up_is_reported_with_the_solution_before_it():
    with pytest.raises(stfe.NotConverged, match=r"blows up near t = 0\.(49|5)") as failure:
        stfe.solve(stfe.Problem("laplace(u) + u**2", {"x": (0, 1)}, "neumann", 2, 1), max_seconds=200)
    assert failure.value.solution(x=0.5, t=0.25) == pytest.approx(4, rel=0.02)
    with pytest.raises(ValueError, match="outside"):
        failure.value.solution(x=0.5, t=0.9)


@pytest.mark.quick
def test_zero_steady_state_is_preserved_exactly():
    solution = stfe.solve(stfe.Problem("laplace(u) + u - u**3", {"x": (0, 1)}, "neumann", 0, 1))
    assert not solution(x=np.linspace(0, 1, 9), t=1).any()


def test_narrow_initial_peak_is_resolved():
    def build_problem(width):
        return stfe.Problem("1e-3*laplace(u)", {"x": (0, 1)}, "neumann", f"1 + exp(-((x - 0.3721)/{width})**2)", 1)

    solution = stfe.solve(build_problem(3e-4), recipe=stfe.Precise(steps=6))
    assert solution.integrate("u - 1", t=1) == pytest.approx(3e-4 * np.sqrt(np.pi), rel=0.05)
    assert stfe.reference(build_problem(5e-5), 1e-4).integrate("u - 1", t=1) == pytest.approx(
        5e-5 * np.sqrt(np.pi), rel=0.05
    )


def test_short_source_pulse_is_resolved():
    problem = stfe.Problem("0.1*laplace(u) + 50*exp(-((t - 0.62)/0.005)**2)", {"x": (0, 1)}, "neumann", "cos(pi*x)", 1)
    exact = f"{HEAT_SOLUTION} + sqrt(pi)/8*erfc((0.62 - t)/0.005)"
    assert stfe.error(stfe.solve(problem, 1e-3), exact) < 1e-3


@pytest.mark.quick
def test_solve_times_out_after_max_seconds():
    with pytest.raises(stfe.NotConverged, match="max_seconds"):
        stfe.solve(stfe.experiments.benchmark(), 1e-6, max_seconds=1e-3)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tol": 0}, "above 0"),
        ({"tol": "1e-3"}, "must be a number"),
        ({"tol": 1e-14}, "tol must satisfy"),
        ({"tol": 1e-3, "recipe": stfe.Paper()}, "tol must be None"),
        ({"tol": 1e-3, "recipe": stfe.Precise(steps=5)}, "tol must be None"),
        ({"recipe": "paper"}, "recipe must be"),
        ({"seed": -1}, "seed"),
        ({"device": "gpu"}, "Unknown device"),
        ({"device": "cuda:99"}, "no such GPU"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        stfe.solve(HEAT, **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_solution_loads_on_a_cpu(tmp_path):
    stfe.solve(HEAT, 1e-4, device="cuda").save(tmp_path / "run.stfe")
    assert stfe.error(stfe.load(tmp_path / "run.stfe", device="cpu"), HEAT_SOLUTION) < 1e-4
    assert stfe.solve(HEAT, recipe=SMALL_RECIPE, device="cuda").error_estimate < 10
