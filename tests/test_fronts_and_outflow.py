"""Degenerate diffusion, conditions on outflow faces, and oblique discontinuities of the initial state."""

import numpy as np
import pytest

import stfe
from stfe.analysis.degeneracy import find_front_profile
from stfe.estimation.propagation import _coarsen_mesh, build_initial_mesh
from stfe.spectral.mesh import Mesh

PARABOLA = "max(0, 1 - x**2/12)"
BARENBLATT = "(1 + t)**(-1/3)*max(0, 1 - x**2/12/(1 + t)**(2/3))"


def create_porous_medium(rhs="laplace(u**2)", initial=PARABOLA):
    return stfe.Problem(rhs, {"x": (-6, 6)}, "dirichlet", initial, 2)


@pytest.fixture(scope="module")
def solution():
    return stfe.solve(create_porous_medium(), tol=1e-3)


@pytest.mark.parametrize(
    ("rhs", "initial", "expected"),
    [
        ("laplace(u**2)", PARABOLA, (0, 1)),
        ("d_dx(u**2*d_dx(u)) + u*(1 - u)", PARABOLA, (0, 0.5)),
        ("laplace((u + 1)**2)", f"{PARABOLA} - 1", (-1, 1)),
        ("laplace(u**2)", f"{PARABOLA} + 0.1", None),
        ("laplace(u**2) + 1", PARABOLA, None),
        ("u*laplace(u)", PARABOLA, None),
        ("laplace(u)", PARABOLA, None),
    ],
)
def test_front_detection(rhs, initial, expected):
    assert find_front_profile(create_porous_medium(rhs, initial)) == expected


def test_porous_medium_meets_tolerance(solution):
    error = stfe.error(solution, BARENBLATT)
    assert error < 1e-3
    assert solution.error_estimate == pytest.approx(error, rel=0.3)
    assert not solution(x=[-5.5, 5.5], t=2).any()


def test_saved_solution_keeps_its_front_profile(solution, tmp_path):
    solution.save(tmp_path / "front.stfe")
    x, t = np.linspace(-6, 6, 41), np.array([0, 0.5, 2])[:, None]
    np.testing.assert_array_equal(stfe.load(tmp_path / "front.stfe")(x=x, t=t), solution(x=x, t=t))


def create_advection(boundary, initial, t_end=1.0):
    return stfe.Problem("-d_dx(u) - u", {"x": (0, 1)}, boundary, initial, t_end)


@pytest.mark.parametrize(
    ("boundary", "initial", "t_end"),
    [
        ("dirichlet", "exp(-300*(x - 0.3)**2)", 1),
        ({"x-": {"value": "sin(t)**2"}, "x+": "dirichlet"}, 0, 100),
        ({"x-": {"value": "sin(t)**2"}, "x+": "neumann"}, 0, 2),
    ],
)
def test_contradicted_outflow_condition_is_refused(boundary, initial, t_end):
    with pytest.raises(ValueError, match=r"x\+ over-determines the problem.*'outflow'"):
        create_advection(boundary, initial, t_end)


@pytest.mark.parametrize(
    ("boundary", "initial", "t_end"),
    [
        ("dirichlet", "exp(-300*(x - 0.3)**2)", 0.3),
        ({"value": "sin(5*(x - t))*exp(-t)"}, "sin(5*x)", 3),
        ({"x-": {"value": "sin(-5*t)*exp(-t)"}, "x+": {"derivative": "5*cos(5*(x - t))*exp(-t)"}}, "sin(5*x)", 3),
    ],
)
def test_consistent_outflow_condition_is_accepted(boundary, initial, t_end):
    assert len(create_advection(boundary, initial, t_end).geometry.boundary_conditions) == 2


def test_mesh_is_coarsened_after_an_oblique_discontinuity():
    problem = stfe.Problem("laplace(u)", {"x": (-1, 1), "y": (-1, 1)}, "neumann", "x**2 + y**2 < 0.25", 1)
    mesh = Mesh.from_problem(problem, build_initial_mesh(problem).degree, 32)
    x, y = mesh.coordinates
    error = np.exp(-30 * (x**2 + y**2))[None]
    coarse, coarse_error = _coarsen_mesh(problem, mesh, error)
    assert coarse.shape[0] < mesh.shape[0] / 2
    assert mesh.compute_rms(coarse.interpolate_to(mesh, coarse_error) - error) < 0.02 * mesh.compute_rms(error)
