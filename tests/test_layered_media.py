"""Coefficients that jump under a derivative, with the flux continuous."""

import numpy as np
import pytest
import torch

import stfe

X = np.linspace(0, 1, 41)
KINKED = "where(x < 0.5, 1.6*x, 0.6 + 0.4*x)"  # steady for the conductivities 0.25 and 1


def create_problem(rhs, boundary="dirichlet", initial="sin(pi*x)", t_end=1, **arguments):
    return stfe.Problem(rhs, {"x": (0, 1)}, boundary, initial, t_end, **arguments)


@pytest.fixture(scope="module")
def decaying_mode():
    """A problem whose solution is sin(πs) exp(−0.1π²t), where s has the slopes 3/2 and 3/4."""
    definitions = {"slope": "where(x < 1/3, 1.5, 0.75)", "s": "min(1.5*x, 0.25 + 0.75*x)"}
    problem = create_problem("d_dx(0.1/slope*d_dx(u))/slope", initial="sin(pi*s)", definitions=definitions)
    return problem, "sin(pi*min(1.5*x, 0.25 + 0.75*x))*exp(-0.1*pi**2*t)"


@pytest.fixture(scope="module")
def solution(decaying_mode):
    return stfe.solve(decaying_mode[0], tol=1e-3)


def test_reference_matches_a_mode_with_a_heat_capacity(decaying_mode):
    problem, exact = decaying_mode
    assert stfe.error(stfe.reference(problem, tol=1e-7), exact, time_points=5) < 1e-7


def test_solve_meets_tolerance(decaying_mode, solution):
    error = stfe.error(solution, decaying_mode[1])
    assert error < 1e-3
    assert error < 1.5 * solution.error_estimate


def test_saved_solution_keeps_its_interface_inputs(solution, tmp_path):
    solution.save(tmp_path / "layers.stfe")
    t = np.array([0, 0.01, 0.5, 1])[:, None]
    np.testing.assert_array_equal(stfe.load(tmp_path / "layers.stfe")(x=X, t=t), solution(x=X, t=t))


def test_continuous_terms_are_part_of_the_flux():
    boundary = {"x-": "dirichlet", "x+": {"value": 1}}
    problem = create_problem("d_dx(where(x < 0.5, 0.05, 0.8)*d_dx(u)) + 0.2*laplace(u)", boundary, KINKED)
    assert stfe.error(stfe.reference(problem, tol=1e-7), KINKED, time_points=5) < 1e-7


def test_reference_conserves_mass_across_a_periodic_seam():
    problem = create_problem("d_dx(where(x < 0.3, 0.5, 0.05)*(1 + u**2)*d_dx(u) - (x < 0.3)*u)", "periodic", 1, 0.05)
    result = stfe.reference(problem, tol=1e-4)
    assert np.ptp(result(x=X, t=0.05)) > 0.1
    assert result.integrate("u", t=0.05) == pytest.approx(1, abs=1e-5)


def test_reference_has_interfaces_along_the_second_axis():
    steady = KINKED.replace("x", "y")
    rhs = "d_dx(k*d_dx(u)) + d_dy(k*d_dy(u))"
    boundary = {"x": "neumann", "y": {"value": "y"}}
    problem = stfe.Problem(
        rhs, {"x": (0, 1), "y": (0, 1)}, boundary, steady, 1, definitions={"k": "where(y < 0.5, 0.25, 1)"}
    )
    assert stfe.error(stfe.reference(problem, tol=1e-5), steady, time_points=3) < 1e-5


def test_estimate_detects_a_flux_jump():
    """u = x has no pointwise residual."""

    class Identity(torch.nn.Module):
        def forward(self, points):
            return points[:, :1]

    problem = create_problem("d_dx(where(x < 0.5, 0.25, 1)*d_dx(u))", {"value": "x"}, "x")
    u = stfe.reference(problem, tol=1e-3)(x=X, t=(np.arange(10)[:, None] + 0.5) / 10)
    expected = np.linalg.norm(u - X) / np.linalg.norm(u)
    assert float(stfe.estimate_error(problem, Identity())) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(
    ("rhs", "message"),
    [
        ("d_dx(where(x < t, 1, 2)*d_dx(u))", "at fixed values"),
        ("laplace(where(x < 0.5, 1, 2)*u)", "within a flux"),
        ("d_dx(where(x < 0.5, 1, 2)*d_dx(u))**3", "linearly"),
        ("d_dx(where(x < 0.5, 1, 2)*d_dx(u)) - laplace(laplace(u))", "fourth derivative"),
    ],
)
def test_unsupported_jump_is_refused(rhs, message):
    with pytest.raises(ValueError, match=message):
        create_problem(rhs, "neumann")


def test_paper_recipe_is_refused(decaying_mode):
    with pytest.raises(ValueError, match="Paper does not support a jump"):
        stfe.solve(decaying_mode[0], recipe=stfe.Paper())
