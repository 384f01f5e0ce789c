"""Queries, errors and exports of systems, against closed forms."""

from dataclasses import replace

import numpy as np
import pytest
import xarray as xr

import stfe

X, T = np.linspace(0, 1, 11), np.linspace(0, 1, 5)[:, None]
PROBLEM = stfe.Problem(
    rhs={"c": "laplace(mu)", "eta": "laplace(eta) - mean(c)"},
    domain={"x": (0, 2)},
    boundary={"c": "neumann", "eta": {"x-": "dirichlet", "x+": {"value": 1}}},
    initial={"c": "mode", "eta": 0},
    t_end=1,
    definitions={"mu": "c - laplace(c)", "mode": "exp(-t)*cos(pi*x)"},
)
FORMULAS = {"c": "mode", "eta": "1000*x**2*(1 + t)"}
EXACT = stfe.Exact(PROBLEM, FORMULAS)
C, ETA = np.exp(-T) * np.cos(np.pi * X), 1000 * X**2 * (1 + T)


@pytest.mark.quick
def test_call_returns_each_field_from_one_evaluation(monkeypatch):
    calls, evaluate_jet = [], EXACT.evaluate_jet
    monkeypatch.setattr(EXACT, "evaluate_jet", lambda *args: calls.append(args) or evaluate_jet(*args))
    assert EXACT(x=X, t=T) == {"c": pytest.approx(C), "eta": pytest.approx(ETA)}
    assert len(calls) == 1


def test_single_field_of_any_name_is_an_array():
    exact = stfe.Exact(stfe.Problem({"φ": "laplace(φ)"}, {"x": (0, 1)}, "neumann", 0, 1), "x + t")
    assert exact(x=X, t=T) == pytest.approx(X + T)
    assert exact.to_xarray().name == "φ"
    assert stfe.error(exact, stfe.Exact(replace(exact.problem, rhs="laplace(u)"), "2*(x + t)")) == pytest.approx(0.5)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("mu", (1 + np.pi**2) * C),
        ("laplace(mu)", -(np.pi**2) * (1 + np.pi**2) * C),
        ("d_dx(laplace(c))", np.pi**3 * np.exp(-T) * np.sin(np.pi * X)),
        ("d_dt(c*eta)", C * (1000 * X**2 - ETA)),
        ("eta - mean(eta)", ETA - 4000 / 3 * (1 + T)),
        ("mean(d_dt(eta)) + mean(c > 0)", 4000 / 3 + 0.5 + 0 * C),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_formula_matches_its_closed_form(formula, expected):
    assert EXACT.evaluate(formula, x=X, t=T) == pytest.approx(expected, abs=1e-8)


def test_mixed_derivatives_match_their_closed_forms():
    exact = stfe.Exact(stfe.Problem("laplace(u)", dict.fromkeys("xy", (0, 1)), "neumann", 0, 1), "exp(2*x + 3*y)")
    formulas = "d_dx(d_dy(u))", "d_dy(d2_dx2(u))", "laplace(laplace(u))", "gradient_squared(u)"
    assert [exact.evaluate(formula, x=0, y=0, t=0) for formula in formulas] == pytest.approx([6, 12, 169, 13])


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("(eta - mean(eta))**2", 2e6 * 2**2 * (16 / 5 - 16 / 9)),
        ("eta > mean(eta)", 2 - 2 / np.sqrt(3)),
        ("abs(laplace(laplace(c)))", 4 * np.pi**3 / np.e),
        ("exp(-((x - 0.3)/1e-5)**2)*d_dt(eta)*mean(x)", 90e-5 * np.sqrt(np.pi)),
        ("mod(x, 0.8)", 0.72),
        ("sech((x - 0.3)/0.01)", np.pi * 0.01),
    ],
)
def test_integral_matches_its_closed_form(formula, expected):
    assert EXACT.integrate(formula, t=1) == pytest.approx(expected, rel=1e-6)


def test_time_derivative_of_a_reference_is_that_of_the_equation():
    problem = stfe.Problem("0.1*laplace(u)", {"x": (0, 1)}, "neumann", "cos(pi*x)", 1)
    expected = -0.1 * np.pi**2 * np.exp(-0.1 * np.pi**2 * T) * np.cos(np.pi * X)
    assert stfe.reference(problem, 1e-6).evaluate("d_dt(u)", x=X, t=T) == pytest.approx(expected, abs=1e-3)


def test_error_is_the_largest_relative_error_of_a_field():
    solution = stfe.Exact(PROBLEM, {"c": "1.02*mode", "eta": "1010*x**2*(1 + t)"})
    assert stfe.error(solution, FORMULAS) == stfe.error(solution, EXACT) == pytest.approx(0.02)
    assert stfe.error(solution, FORMULAS, field="mu") == pytest.approx(0.02)
    for truth in (EXACT, FORMULAS["eta"], {"eta": FORMULAS["eta"]}):
        assert stfe.error(solution, truth, field="eta") == pytest.approx(0.01)


def test_error_takes_labelled_arrays_on_their_own_coordinates():
    solution = stfe.Exact(PROBLEM, {"c": "1.02*mode", "eta": "1010*x**2*(1 + t)"})
    data = EXACT.to_xarray(x=X, t=T)
    scattered = data.isel(x=xr.DataArray([0, 3, 10]), t=xr.DataArray([4, 0, 2]))
    with_later_time = xr.concat([data, data.isel(t=0).assign_coords(t=2.0)], "t")
    for truth in (data, data.transpose(), data.sel(t=0.5), scattered, with_later_time):
        assert stfe.error(solution, truth) == pytest.approx(0.02)
        assert stfe.error(solution, truth["eta"], field="eta") == pytest.approx(0.01)
        assert stfe.error(solution, truth["eta"]) == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stfe.Exact(PROBLEM, "x"), "one formula for each field"),
        (lambda: stfe.Exact(PROBLEM, {"c": "mu", "eta": 0}), "cannot depend on c"),
        (lambda: stfe.error(EXACT, {"c": 0}), "one formula for each field"),
        (lambda: stfe.error(EXACT, EXACT, field="etta"), "Did you mean 'eta'"),
        (lambda: stfe.error(EXACT, stfe.Exact(stfe.experiments.hump(), 0)), "truth has no field or definition 'c'"),
        (lambda: stfe.error(EXACT, EXACT.to_xarray("c").rename("data")), "Pass a Dataset"),
        (lambda: stfe.error(EXACT, EXACT.to_xarray("c"), field="eta"), "truth is named 'c', but field='eta'"),
        (lambda: stfe.error(EXACT, EXACT.to_xarray()[["c"]]), "no variable 'eta'"),
        (lambda: stfe.error(EXACT, EXACT.to_xarray().rename(t="time")), "must have the coordinates x, t"),
        (lambda: stfe.error(EXACT, EXACT.to_xarray(), points=5), "own coordinates"),
        (lambda: EXACT.evaluate("u", x=0, t=0), "unknown name 'u'.*c, eta"),
    ],
)
def test_invalid_query_is_rejected_with_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_dataset_round_trips_through_netcdf(tmp_path):
    EXACT.to_xarray(x=X, t=T).to_netcdf(tmp_path / "fields.nc")
    data = xr.load_dataset(tmp_path / "fields.nc")
    assert (data["c"].values, data["eta"].values) == (pytest.approx(C), pytest.approx(ETA))
    assert data.attrs["equation"].splitlines() == ["c_t = laplace(mu)", "eta_t = laplace(eta) - mean(c)"]
    assert data.attrs["boundary"].splitlines() == ["c: neumann", "eta: x-: dirichlet; x+: value = 1.0"]
    assert "mu = c - laplace(c)" in data.attrs["definitions"]


def test_dataset_at_one_time_is_refined_for_the_smallest_field():
    exact = stfe.Exact(PROBLEM, {"c": "1e6*x", "eta": "1e-6*tanh((x - 0.4137)/0.01)"})
    exact.error_estimate = 1e-6
    restart = replace(PROBLEM, initial=exact.to_xarray(t=1))
    points = restart.geometry.build_uniform_grid(3000)
    interpolated = restart.equation.initial_fields[1](restart.geometry.name_coordinates(points)).numpy()
    assert interpolated == pytest.approx(exact(x=points[:, 0].numpy(), t=1)["eta"], abs=1e-10)
