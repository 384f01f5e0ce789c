"""The gallery's disc by a smoothed mask, against the exact solution in the disc."""

import pytest

import stfe
from stfe.lab import gallery


def test_initial_state_is_the_bessel_mode():
    problem = gallery.build_masked_disc(0.1)
    exact = gallery.tabulate_disc_mode(problem.t_end).isel(t=0)
    assert stfe.error(stfe.Exact(problem, problem.initial), exact) < 1e-11


def test_error_of_the_mask_is_of_second_order():
    exact = gallery.tabulate_disc_mode(0.3)
    wide, narrow = (stfe.error(stfe.reference(gallery.build_masked_disc(width), 1e-3), exact) for width in (0.2, 0.1))
    assert wide / narrow == pytest.approx(4, rel=0.1)
