"""`Solution.to_torch`: its values and derivatives against `evaluate`, finite differences and an exact solution."""

import copy
import pickle
from dataclasses import replace
from math import pi

import numpy as np
import pytest
import torch

import stfe
from stfe.lab.external_networks import HEAT

SYSTEM = stfe.Problem(
    {"a": "0.1*laplace(a) - b", "b": "0.2*laplace(b) + a"},
    {"x": (0, 1), "y": (0, 1)},
    "neumann",
    {"a": "cos(pi*x)*cos(pi*y)", "b": "cos(pi*y)"},
    1,
)
UNIT_POINTS = torch.rand(20, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def solution():
    return stfe.solve(HEAT, tol=1e-5)


def differentiate(values, points):
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def test_values_and_derivatives_equal_those_of_evaluate(solution):
    points = torch.cat([UNIT_POINTS[:, :2], torch.tensor([[0.0, 0.0], [0.4, 0.0], [1.0, 1.0]])]).requires_grad_()
    u = solution.to_torch()(points)
    assert u.shape == (len(points), 1) and u.dtype == torch.float64
    u_x, u_t = differentiate(u, points).T
    x, t = points.detach().numpy().T
    actual = {"u": u[:, 0], "d_dx(u)": u_x, "d_dt(u)": u_t, "laplace(u)": differentiate(u_x, points)[:, 0]}
    for formula, values in actual.items():
        assert values.detach().numpy() == pytest.approx(solution.evaluate(formula, x=x, t=t), abs=1e-11)


def test_second_derivatives_in_time_match_the_exact_solution(solution):
    points = UNIT_POINTS[:, :2].clone().requires_grad_()
    u_xt, u_tt = differentiate(differentiate(solution.to_torch()(points), points)[:, 1], points).detach().T
    (x, t), rate = points.detach().T, -0.1 * pi**2
    assert torch.allclose(u_xt, -pi * rate * (rate * t).exp() * (pi * x).sin(), atol=5e-3)
    assert torch.allclose(u_tt, rate**2 * (rate * t).exp() * (pi * x).cos(), atol=2e-2)


def test_system_in_two_dimensions_passes_the_gradient_checks():
    recipe = stfe.Paper(width=8, depth=2, rbfs=4, epochs=1, steps_per_epoch=1, activation="silu")
    system = stfe.solve(SYSTEM, recipe=recipe)
    module, points = system.to_torch(), UNIT_POINTS[:2].clone().requires_grad_()
    expected = system(**dict(zip("xyt", points.detach().numpy().T, strict=True)))
    assert module(points).detach().numpy() == pytest.approx(np.stack([expected["a"], expected["b"]], 1), abs=1e-13)
    assert torch.autograd.gradcheck(module, points, fast_mode=True)
    assert torch.autograd.gradgradcheck(module, points, fast_mode=True)


def test_estimate_of_the_module_agrees_with_that_of_the_solver(solution):
    assert float(stfe.estimate_error(HEAT, solution.to_torch())) == pytest.approx(solution.error_estimate, rel=0.2)


def test_estimate_of_a_module_with_an_initial_layer_agrees_with_that_of_the_solver():
    """Rounding errors dominate u_t at the start of this solution, and must not count as jumps."""
    problem = stfe.Problem("0.1*laplace(u)", {"x": (0, 1)}, "dirichlet", "sin(pi*x)", 1)
    solution = stfe.solve(problem, 1e-2)
    assert float(stfe.estimate_error(problem, solution.to_torch())) == pytest.approx(solution.error_estimate, rel=0.2)


def test_module_can_be_moved_copied_and_batched(solution):
    module, points = solution.to_torch(), UNIT_POINTS[:, :2].float()
    assert not list(module.parameters())
    for other in (copy.deepcopy(module).to("cpu", torch.float32), pickle.loads(pickle.dumps(module))):
        assert torch.equal(other(points.view(4, 5, 2)), module(points).view(4, 5, 1))
    assert module(points[:0]).shape == (0, 1)


def test_networks_are_transferred_when_the_device_differs(solution):
    """torch distinguishes "cpu:0" from "cpu", so this takes the path of a transfer from a GPU."""
    module, points = replace(solution, device=torch.device("cpu:0")).to_torch(), UNIT_POINTS[:, :2]
    assert torch.equal(module(points), solution.to_torch()(points))
    assert module.solution.device == torch.device("cpu") and module.solution.model is not solution.model


@pytest.mark.parametrize(
    ("points", "expected_message"),
    [(torch.zeros(4, 3), "with the columns x, t"), (torch.tensor([[0.5, 2.0]]), "t = 2.0 lies outside")],
)
def test_invalid_points_are_refused(solution, points, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        solution.to_torch()(points)
