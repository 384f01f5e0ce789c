"""`estimate_error` against errors that are known exactly, and the modules that it refuses."""

import copy
import math
from math import pi

import numpy as np
import pytest
import torch
from torch import nn

import stfe
from stfe.lab.external_networks import DEEPXDE, HEAT, HEAT_SOLUTION, PLAIN_BURGERS, SUPERVISED_CASES, Perceptron

X, T = np.linspace(0, 1, 21), np.linspace(0, 1, 11)[:, None]


class Formula(nn.Module):
    """A function of the input columns."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, points):
        return self.function(*points.T)


def decay_mode(x, t, wavenumber=1):
    return (-0.1 * (wavenumber * pi) ** 2 * t).exp() * (wavenumber * pi * x).cos()


def perturb_heat(compute_error):
    return Formula(lambda x, t: decay_mode(x, t) + compute_error(x, t))


def assert_accurate(result, truth):
    assert float(result) == pytest.approx(stfe.error(result.approximation, truth), rel=0.05)


@pytest.mark.parametrize(
    ("part", "compute_error"),
    [
        ("equation", lambda x, t: 1e-3 * t * (2 * pi * x).cos()),
        ("equation", lambda x, t: 1e-3 * (t > 0.5)),
        ("initial", lambda x, t: 1e-7 * decay_mode(x, t, 3)),
    ],
    ids=["residual", "time_windows", "initial_condition"],
)
def test_error_is_attributed_to_its_only_source(part, compute_error):
    result = stfe.estimate_error(HEAT, perturb_heat(compute_error))
    assert_accurate(result, HEAT_SOLUTION)
    expected_parts = {"equation": 0, "initial": 0, "boundary": 0, part: result.total}
    assert result.parts == pytest.approx(expected_parts, abs=0.03 * result.total)


@pytest.mark.parametrize("boundary", ["neumann", {"value": HEAT_SOLUTION}, "periodic"])
def test_wrong_boundary_values_are_attributed_to_the_boundary(boundary):
    problem = stfe.Problem("0.1*laplace(u)", {"x": (0, 2)}, boundary, "cos(pi*x)", 1)
    heat_kernel = perturb_heat(lambda x, t: 0.1 * (-((x + 0.5) ** 2) / (0.4 * t + 1e-3)).exp() / (t + 2.5e-3).sqrt())
    result = stfe.estimate_error(problem, heat_kernel)
    assert_accurate(result, HEAT_SOLUTION)
    assert result.parts == pytest.approx(
        {"equation": 0, "initial": 0, "boundary": result.total}, abs=0.03 * result.total
    )


@pytest.mark.quick
def test_error_field_and_curve_match_the_true_error():
    result = stfe.estimate_error(HEAT, perturb_heat(lambda x, t: 1e-3 * t * (2 * pi * x).cos()))
    assert result.field(x=X, t=T) == pytest.approx(1e-3 * T * np.cos(2 * pi * X), abs=2e-5)
    assert result.estimate_at(T) == pytest.approx(math.sqrt(3) * result.total * T, abs=0.03 * result.total)
    assert result.by_field == {"u": result.total}
    assert stfe.plot(result.field).axes[0].get_title() == "error of u"
    lines = stfe.plot_estimate(result, HEAT_SOLUTION).axes[0].lines
    true_error, estimate = (line.get_ydata()[-1] for line in lines)
    assert estimate == pytest.approx(true_error, rel=0.05)


@pytest.mark.parametrize("factor", [0, 100])
def test_wrong_amplitude_is_relative_to_the_solution(factor):
    result = stfe.estimate_error(HEAT, Formula(lambda x, t: factor * decay_mode(x, t)))
    assert result.total == pytest.approx(abs(factor - 1), rel=0.03)
    assert "NOT A SOLUTION" in repr(result)


def test_estimate_is_infinite_if_the_true_solution_blows_up():
    problem = stfe.Problem("0.1*laplace(u) + u**2", {"x": (0, 1)}, "neumann", 1, 2)
    result = stfe.estimate_error(problem, Formula(lambda x, t: 1 + t))
    assert result.total == math.inf
    assert result.field(x=0.5, t=0.5) == pytest.approx(1.5 - 2, rel=0.1)
    assert np.isnan(result.field(x=0.5, t=1.9))


@pytest.mark.parametrize(
    "case",
    [PLAIN_BURGERS, *(case for case in SUPERVISED_CASES if case.name in ("wave_fit", "front_2d_fit"))],
    ids=lambda case: case.name,
)
def test_estimate_of_a_trained_network_matches_its_error(case):
    """The wave's network violates a Dirichlet condition, which no diffusion smooths."""
    *_, network = case.load_networks().values()
    assert_accurate(stfe.estimate_error(case.problem, network), case.exact)


def test_hard_constraints_leave_only_the_equation_part():
    result = stfe.estimate_error(DEEPXDE.problem, DEEPXDE.load_networks()["L-BFGS 4000"])
    assert result.parts == pytest.approx({"equation": result.total, "initial": 0, "boundary": 0}, abs=1e-3)


def test_module_is_judged_in_evaluation_mode_and_is_not_modified():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(), nn.Linear(8, 1))
    state = copy.deepcopy(module.state_dict())
    with torch.inference_mode():
        result = stfe.estimate_error(HEAT, module)
    assert_accurate(result, HEAT_SOLUTION)
    assert module.training and all(parameter.requires_grad for parameter in module.parameters())
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("module", "expected_message"),
    [
        (decay_mode, "must be a torch.nn.Module"),
        (nn.Linear(3, 1), "fails on an input of shape .* with the columns x, t"),
        (nn.Linear(2, 2), "returns the shape"),
        (Formula(lambda x, t: (x, t)), "returns tuple"),
        (Formula(lambda x, t: (x - 0.5).sqrt()), "NaN or infinite at x ="),
        (Formula(lambda x, t: x + torch.rand_like(x)), "not deterministic"),
        (Formula(lambda x, t: x - x.mean()), "mixes different points"),
        (Formula(lambda x, t: decay_mode(x, t.detach())), "not differentiable .* in t"),
        (perturb_heat(lambda x, t: 1e-3 * (x - 0.3).relu()), "not smooth: .* at x = 0.3, as with ReLU"),
    ],
)
def test_module_that_cannot_be_judged_is_refused(module, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        stfe.estimate_error(HEAT, module)


@pytest.mark.quick
def test_parametric_problem_is_refused():
    problem = stfe.experiments.benchmark((1e-4, 1e-3), (3, 6))
    with pytest.raises(ValueError, match="parametric"):
        stfe.estimate_error(problem, Perceptron(problem, 4))
