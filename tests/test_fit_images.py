"""`fit` on image sequences, whose first frame may be the noisy initial condition."""

from dataclasses import replace

import numpy as np
import pytest
import xarray as xr

import stfe
from stfe.inverse.first_frame import FirstFrame
from stfe.inverse.observations import Observations

HEAT = stfe.Problem("d*laplace(u) - k*u", {"x": (0, 1)}, "neumann", None, 1, {"d": 0.06, "k": 0.6})
SQUARE = replace(HEAT, domain={"x": (0, 1), "y": (0, 2)}, boundary={"x": "periodic", "y": "neumann"})
SYSTEM = stfe.Problem({"a": "laplace(a)", "b": "k*a"}, {"x": (0, 1)}, "neumann", {"a": 1, "b": 0}, 1, {"k": 1})


def build_axis(name, nodes):
    return xr.DataArray(nodes, {name: nodes})


def add_noise(images, std):
    return images + np.random.default_rng(0).normal(0, std, images.shape)


def find_first_frame(problem, images):
    return FirstFrame.find(problem, Observations.from_table(images, problem), 0)


T, X, Y = (
    build_axis("t", np.linspace(0, 1, 5)),
    build_axis("x", np.arange(0.5, 64) / 64),
    build_axis("y", np.linspace(0, 2, 48)),
)
LINES = np.exp(-T / 2) * (1 + np.exp(-0.05 * np.pi**2 * T) * np.cos(np.pi * X))  # d = 0.05, k = 0.5
IMAGES = np.exp(-T) * np.tanh(3 * np.sin(2 * np.pi * X) * np.cos(np.pi * Y))


@pytest.mark.quick
def test_images_in_any_order_of_dimensions_are_the_table_of_their_unmasked_pixels():
    masked = IMAGES.where(Y < 1.5)
    for samples in (masked.transpose("y", "t", "x").rename("intensity"), masked.to_dataset(name="u")):
        observations = Observations.from_table(samples, SQUARE)
        x, y, t = observations.coordinates.values()
        assert len(observations) == masked.count()
        assert observations.u == pytest.approx(np.exp(-t) * np.tanh(3 * np.sin(2 * np.pi * x) * np.cos(np.pi * y)))
    assert list(Observations.from_table(LINES.rename("b"), SYSTEM).values) == ["b"]
    assert Observations.from_table(xr.Dataset({"b": LINES, "a": LINES}), SYSTEM).counts.tolist() == [320, 320]


@pytest.mark.quick
def test_denoised_frame_is_closer_to_the_truth_and_knows_its_error():
    first_frame = find_first_frame(SQUARE, add_noise(IMAGES, 0.05))
    error_rms = np.std(first_frame.apply_to(SQUARE).initial.values - IMAGES[0].values)
    assert error_rms < 0.5 * 0.05
    assert np.sqrt(np.mean(first_frame.frames["u"].stds ** 2)) == pytest.approx(error_rms, rel=0.3)


@pytest.mark.quick
def test_rough_initial_condition_is_kept_if_the_later_frames_have_no_noise():
    images = xr.where(T == 0, add_noise(IMAGES, 0.05), 0.1 * T + 0 * IMAGES)
    problem = replace(SQUARE, initial=images[0])
    assert find_first_frame(problem, images).apply_to(problem).initial.values == pytest.approx(images[0].values)


@pytest.mark.quick
def test_only_a_complete_frame_at_zero_that_is_the_initial_condition_is_denoised():
    assert find_first_frame(replace(SQUARE, initial=IMAGES[0]), IMAGES)
    assert not find_first_frame(replace(SQUARE, initial=IMAGES[0]), add_noise(IMAGES, 0.01))
    assert not find_first_frame(replace(SQUARE, initial="sin(2*pi*x)"), IMAGES)
    assert not find_first_frame(SQUARE, IMAGES[1:])
    assert not find_first_frame(SQUARE, IMAGES.where(X + Y < 2.5))


def test_standard_errors_are_the_cramer_rao_bound_for_an_unknown_initial_condition():
    """The bound is that for unknown amplitudes of the two modes. For known ones it is less than 75% of that."""
    fitted = stfe.fit(HEAT, add_noise(LINES, 0.03), ["d", "k"], tol=1e-3)
    mean = np.exp(-T / 2) + 0 * X
    mode = LINES - mean
    jacobian = np.column_stack([item.values.ravel() for item in (-(np.pi**2) * T * mode, -T * LINES, mode, mean)])
    bounds = 0.03 * np.linalg.norm(np.linalg.pinv(jacobian)[:2], axis=1)
    errors = np.array(list(fitted.standard_errors.values()))
    assert (0.03 * np.linalg.norm(np.linalg.pinv(jacobian[:, :2]), axis=1) < 0.75 * bounds).all()
    assert errors == pytest.approx(bounds, rel=0.25)
    assert (abs(np.array(list(fitted.constants.values())) - [0.05, 0.5]) < 3 * errors).all()
    assert fitted.noise == pytest.approx(0.03, rel=0.15)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("problem", "samples", "message"),
    [
        (HEAT, LINES.rename(t="time"), "no coordinate 't'"),
        (HEAT, LINES.drop_vars("x"), "no coordinate 'x'"),
        (HEAT, LINES.to_dataset(name="c"), "none of the variables u"),
        (HEAT, LINES.assign_coords(x=np.arange(64)), r"outside \[0, 1\]"),
        (HEAT, LINES[:1], "only the frame at t = 0"),
        (HEAT, LINES[:, ::16], "8 to 2,048 pixels"),
        (HEAT, LINES[:, 10:], "unmasked pixels of the first frame cover x"),
        (HEAT, IMAGES, "dimension 'y'"),
        (SYSTEM, LINES, "Name it after its field"),
    ],
)
def test_invalid_images_are_rejected_with_their_cause(problem, samples, message):
    with pytest.raises(ValueError, match=message):
        stfe.fit(problem, samples, ["k"])
