"""The passes that provide the result of a solve which times out. The clock is simulated."""

import math

import numpy as np
import pytest

import stfe
from stfe.adaptive import controller
from stfe.adaptive.fallback import TimedPass, choose_fallback_tolerance
from stfe.util.deadline import DeadlineExceeded

FIRST_PASS = TimedPass(1e-2, 2.0)  # projects 200 s for a pass to 1e-10
HEAT = stfe.Problem("0.1*laplace(u) - u", {"x": (0, 1)}, "neumann", "cos(pi*x)", 0.1)
EXACT = stfe.Exact(HEAT, "exp(-(1 + 0.1*pi**2)*t)*cos(pi*x)")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("passes", "remaining_seconds", "expected"),
    [
        pytest.param([FIRST_PASS], math.inf, None, id="no deadline"),
        pytest.param([FIRST_PASS], 401, None, id="ample time"),
        pytest.param([FIRST_PASS], 200, 1e-2 / 25**4, id="a quarter of the time if the outcome is open"),
        pytest.param([FIRST_PASS], 40, 1e-6, id="half of the time if a timeout is certain"),
        pytest.param([FIRST_PASS], 5, None, id="too little time for a better pass"),
        pytest.param([FIRST_PASS, TimedPass(1e-4, 20.0)], 400, 1e-6, id="measured cost exponent"),
    ],
)
def test_fallback_tolerance_fits_the_remaining_time(passes, remaining_seconds, expected):
    assert choose_fallback_tolerance(passes, 1e-10, remaining_seconds) == pytest.approx(expected)


def request_fallback_pass(monkeypatch, last_choice):
    monkeypatch.setattr(
        controller, "choose_fallback_tolerance", lambda passes, *_: 1e-4 if len(passes) == 1 else last_choice()
    )


def test_timeout_returns_the_fallback_pass(monkeypatch):
    def raise_timeout():
        raise DeadlineExceeded

    request_fallback_pass(monkeypatch, raise_timeout)
    with pytest.raises(stfe.NotConverged) as caught:
        stfe.solve(HEAT, 1e-8)
    assert caught.value.reason == "timeout"
    assert stfe.error(caught.value.solution, EXACT) < 1e-4


def test_fallback_pass_does_not_change_a_converged_solution(monkeypatch):
    x = np.linspace(0, 1, 20)
    expected = stfe.solve(HEAT, 1e-5)
    request_fallback_pass(monkeypatch, lambda: None)
    actual = stfe.solve(HEAT, 1e-5)
    assert len(actual.history) > len(expected.history)
    np.testing.assert_array_equal(actual(x=x, t=0.1), expected(x=x, t=0.1))
