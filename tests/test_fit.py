"""`fit` on samples of an exact solution, whose sensitivities give the Cramér–Rao bound in closed form."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import stfe
from stfe.adaptive import initialization, levenberg_marquardt
from stfe.inverse import all_at_once
from stfe.inverse.linearization import LinearizedFit
from stfe.inverse.observations import Observations
from stfe.inverse.sensitivity import compute_perturbed_models
from stfe.util import deadline

TRUE_PROBLEM = stfe.Problem(
    "d*laplace(u) - k*u", {"x": (0, 1)}, "neumann", "a + cos(pi*x)", 1, {"d": 0.1, "k": 0.5, "a": 1}
)
INITIAL_GUESS = TRUE_PROBLEM.at(d=0.25, k=-0.3)
X, T = np.random.default_rng(0).uniform(0, 1, (2, 150))
COSINE_MODE = np.exp(-(0.1 * np.pi**2 + 0.5) * T) * np.cos(np.pi * X)
MEAN = np.exp(-0.5 * T)
SENSITIVITIES = {"d": -(np.pi**2) * T * COSINE_MODE, "k": -T * (COSINE_MODE + MEAN), "a": MEAN}


def generate_samples(noise=0.0):
    return {"x": X, "t": T, "u": COSINE_MODE + MEAN + np.random.default_rng(1).normal(0, noise, len(X))}


def test_exact_samples_recover_the_constants_from_a_guess_of_the_wrong_sign():
    fitted = stfe.fit(INITIAL_GUESS, pd.DataFrame(generate_samples()), ["d", "k"], tol=1e-5, max_seconds=200)
    assert fitted.constants == pytest.approx({"d": 0.1, "k": 0.5}, rel=1e-4)
    assert stfe.error(fitted.solution, "exp(-t/2)*(1 + exp(-0.1*pi**2*t)*cos(pi*x))") < 3e-5
    assert not fitted.confounded


def test_noisy_samples_give_the_least_squares_estimate_and_the_cramer_rao_bound():
    samples, names = generate_samples(0.01), ["d", "k", "a"]
    fitted = stfe.fit(INITIAL_GUESS.at(a=0.7), samples, names, max_seconds=200)
    jacobian = np.array(list(SENSITIVITIES.values())).T
    bound = 0.01 * np.sqrt(np.linalg.inv(jacobian.T @ jacobian).diagonal())
    least_squares_estimate = np.array([0.1, 0.5, 1]) + np.linalg.lstsq(jacobian, samples["u"] - COSINE_MODE - MEAN)[0]
    assert (abs([fitted.constants[name] for name in names] - least_squares_estimate) < 0.6 * bound).all()
    assert [fitted.standard_errors[name] for name in names] == pytest.approx(bound, rel=0.2)
    assert fitted.noise == pytest.approx(0.01, rel=0.2)


def test_unknown_initial_state_is_recovered_with_the_constants():
    fitted = stfe.fit(replace(INITIAL_GUESS, initial=None), generate_samples(0.01), ["d", "k"], max_seconds=200)
    for name, expected in {"d": 0.1, "k": 0.5}.items():
        assert abs(fitted.constants[name] - expected) < 3 * fitted.standard_errors[name] < 0.25 * expected
    assert stfe.error(fitted.solution, "exp(-t/2)*(1 + exp(-0.1*pi**2*t)*cos(pi*x))") < 0.02


def test_factors_of_a_product_are_non_identifiable():
    problem = replace(TRUE_PROBLEM, rhs="d*b*laplace(u) - k*u", constants={"d": 0.3, "b": 0.5, "k": 0.8, "a": 1})
    fitted = stfe.fit(problem, generate_samples(0.01), ["d", "b", "k"], max_seconds=200)
    assert fitted.confounded == [("d", "b")]
    assert np.isnan(fitted.constants["d"]) and np.isinf(fitted.standard_errors["b"])
    assert abs(fitted.constants["k"] - 0.5) < 3 * fitted.standard_errors["k"] < 0.05
    assert "d cannot be told apart from b" in repr(fitted)


@pytest.mark.parametrize(
    ("window_index", "length_fraction"),
    [(1, 1), (1, 0.3), (0, 0.3)],
    ids=["full length", "second shortened", "first shortened"],
)
def test_network_sensitivities_match_those_of_the_exact_solution(window_index, length_fraction):
    """Training shortens a window on stagnation, and the window keeps the input features of its original length."""
    solution = stfe.solve(TRUE_PROBLEM, 1e-3)
    *earlier_windows, last_window = solution.model.windows[: window_index + 1]
    last_window = initialization.rescale_window(last_window, last_window.t0 + length_fraction * last_window.length)
    solution = replace(solution, model=replace(solution.model, windows=(*earlier_windows, last_window)))
    is_covered = last_window.t1 > T
    problems = [
        TRUE_PROBLEM,
        *(TRUE_PROBLEM.at(**{name: TRUE_PROBLEM.constants[name] + 1e-5}) for name in SENSITIVITIES),
    ]
    models = solution.model, *compute_perturbed_models(solution.model, problems)
    trained, unperturbed, *perturbed = (
        replace(solution, model=model)(x=X[is_covered], t=T[is_covered]) for model in models
    )
    assert unperturbed == pytest.approx(trained, abs=1e-4)
    assert models[1].windows[-1].input_features[0][0].times == pytest.approx(last_window.input_features[0][0].times)
    for u, expected in zip(perturbed, SENSITIVITIES.values(), strict=True):
        assert np.linalg.norm((u - unperturbed) / 1e-5 - expected[is_covered]) < 0.01 * np.linalg.norm(
            expected[is_covered]
        )


@pytest.mark.quick
def test_linearization_finds_the_non_identifiable_groups():
    a, b, c = np.random.default_rng(0).normal(size=(3, 30))
    linearization = LinearizedFit(-2 * c, np.array([a, 0 * a, b, c, 5 * a, 1e-3 * b]).T)
    assert linearization.non_identifiable_groups == [[0, 4], [1], [2, 5]]
    assert linearization.compute_step() == pytest.approx([0, 0, 0, 2, 0, 0], abs=1e-9)


@pytest.mark.quick
def test_equivalent_table_formats_give_the_same_observations():
    expected = Observations.from_table(generate_samples(), TRUE_PROBLEM)
    columns = {f" {name}": column[:, None] for name, column in generate_samples().items()}
    for table in (
        columns,
        pd.DataFrame(generate_samples() | {"note": "a"}).astype(object),
        {name: list(column) for name, column in generate_samples().items()},
    ):
        actual = Observations.from_table(table, TRUE_PROBLEM)
        assert np.array_equal([*actual.coordinates.values(), actual.u], [*expected.coordinates.values(), expected.u])
    assert Observations.from_table(generate_samples() | {"t": 1}, TRUE_PROBLEM).coordinates["t"].tolist() == [1] * len(
        X
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"samples": {"x": X, "T": T, "u": X}}, "no column 't'. Did you mean 'T'"),
        ({"samples": generate_samples() | {"u": np.where(np.arange(150) == 7, np.nan, X)}}, "u = nan in row 7"),
        ({"samples": generate_samples() | {"u": np.ma.masked_array(X, np.arange(150) == 3)}}, "u = nan in row 3"),
        ({"samples": generate_samples() | {"x": np.r_[X[:-1], 1.5]}}, r"x = 1.5 in row 149 .* outside \[0, 1\]"),
        ({"samples": generate_samples() | {"u": X[:9]}}, "differ in shape"),
        ({"samples": generate_samples() | {"u": ["0.5"] * 149 + ["1,5"]}}, "u = 1,5 in row 149 .* no real number"),
        ({"samples": generate_samples() | {"u": X + 1j}}, "real numbers"),
        ({"samples": np.zeros((9, 3))}, "dict or a data frame"),
        ({"samples": {"x": X[:2], "t": T[:2], "u": X[:2]}}, "2 samples cannot"),
        ({"unknown": ["dd"]}, "Did you mean 'd'"),
        ({"unknown": []}, "must name"),
        ({"problem": replace(INITIAL_GUESS, initial=None), "unknown": ["a"]}, "No formula depends on a"),
        ({"problem": TRUE_PROBLEM.at(d=(0.1, 0.2))}, "parametric"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        stfe.fit(**{"problem": INITIAL_GUESS, "samples": generate_samples(), "unknown": ["d"]} | changes)


def test_only_fit_accepts_an_unknown_initial_state_and_it_can_time_out():
    for solver in (stfe.solve, stfe.reference):
        with pytest.raises(ValueError, match="only stfe.fit"):
            solver(replace(TRUE_PROBLEM, initial=None))
    with pytest.raises(stfe.NotConverged, match="max_seconds=0.01 ran out"):
        stfe.fit(INITIAL_GUESS, generate_samples(), ["d"], max_seconds=0.01)


def test_fit_escapes_a_local_minimum_of_a_wave_number():
    problem = stfe.Problem("0.01*laplace(u)", {"x": (0, 1)}, "neumann", "1 + cos(k*pi*x)/2", 1, {"k": 2})
    u = 1 + np.exp(-0.16 * np.pi**2 * T) * np.cos(4 * np.pi * X) / 2 + np.random.default_rng(1).normal(0, 0.01, len(X))
    fitted = stfe.fit(problem, {"x": X, "t": T, "u": u}, ["k"])
    assert abs(abs(fitted.constants["k"]) - 4) < 3 * fitted.standard_errors["k"] < 0.01


def test_unknown_initial_state_stops_within_one_step_of_the_deadline(monkeypatch):
    """The deadline's clock counts optimiser steps."""
    steps, take_step = [], levenberg_marquardt.take_step
    monkeypatch.setattr(
        levenberg_marquardt, "take_step", lambda *arguments: steps.append(None) or take_step(*arguments)
    )
    monkeypatch.setattr(deadline, "time", SimpleNamespace(perf_counter=lambda: 1000 * len(steps)))
    with pytest.raises(stfe.NotConverged, match="best estimates so far, in `.fitted`, are d = ") as raised:
        stfe.fit(replace(INITIAL_GUESS, initial=None), generate_samples(0.01), ["d", "k"], max_seconds=13_500)
    assert len(steps) == 14 and raised.value.reason is stfe.FailureReason.TIMEOUT
    assert raised.value.solution(x=X, t=T) == pytest.approx(COSINE_MODE + MEAN, abs=0.1)


def test_unknown_initial_state_does_not_hide_a_wrong_equation(monkeypatch):
    monkeypatch.setattr(all_at_once, "MAX_ROUND_COUNT", 5)
    with pytest.raises(stfe.NotConverged, match="systematic part") as raised:
        stfe.fit(replace(TRUE_PROBLEM.at(k=-1), initial=None), generate_samples(0.01), ["d"])
    assert raised.value.reason is stfe.FailureReason.MISFIT


def test_thin_front_with_unknown_initial_state_does_not_exclude_its_diffusivity(monkeypatch):
    """The Ablowitz–Zeppetella wave of Fisher's equation. The fit of d collapses to zero, of either sign."""
    monkeypatch.setattr(all_at_once, "MAX_ROUND_COUNT", 14)
    width, speed, expected = 0.008, 0.6, {"d": 9.6e-4, "k": 90}
    generator = np.random.default_rng(0)
    x, t = generator.uniform(0, 1, (2, 400))
    u = (1 + np.exp((x - 0.2 - speed * t) / width)) ** -2 + generator.normal(0, 0.01, 400)
    guess = {"d": 1.3 * expected["d"], "k": 0.8 * expected["k"]}
    problem = stfe.Problem("abs(d)*laplace(u) + k*u*(1 - u)", {"x": (0, 1)}, "neumann", None, 1, guess)
    fitted = stfe.fit(problem, {"x": x, "t": t, "u": u}, ["d", "k"])
    for name, value in expected.items():
        assert abs(abs(fitted.constants[name]) - value) < 3 * fitted.standard_errors[name]
