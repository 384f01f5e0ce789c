"""The decisions of the window controller, without training. The expected values follow from `ControllerConfig`."""

import math
from dataclasses import replace
from itertools import product

import pytest

from stfe.adaptive import policy
from stfe.adaptive.policy import Action, ControllerConfig, WindowStatus

pytestmark = pytest.mark.quick

CONFIG = ControllerConfig()
TARGET_RESIDUAL = 2**-10  # a power of two, so that its multiples compare exactly with the thresholds
NON_FINITE_VALUES = [math.inf, math.nan]
REJECTED = {"is_estimate_current": True}  # this near the target, a stagnant window is estimated first
GAINS = [1e-6, 1e-3, 0.05, 0.3, 1.0, 40.0]


def build_status(excess, **fields):
    """Return a status whose residual norm is `excess` times its target, by default after the initial windows."""
    return WindowStatus(excess * TARGET_RESIDUAL, TARGET_RESIDUAL, **{"window_index": 2} | fields)


@pytest.mark.parametrize(
    ("max_excess", "fields"),
    [
        pytest.param(1, {}, id="no training yet"),
        pytest.param(1.25, {"steps_since_estimate": 9}, id="training has cost half an estimate"),
        pytest.param(2, {"steps_since_estimate": 18}, id="training has cost one estimate"),
        pytest.param(3, {"steps_since_estimate": 1000}, id="long training"),
        pytest.param(1, {"window_index": 0}, id="guessed gain without training"),
        pytest.param(30, {"steps_since_estimate": 1000, "window_index": 0}, id="guessed gain in the first window"),
        pytest.param(30, {"steps_since_estimate": 1000, "window_index": 1}, id="guessed gain in the second window"),
        pytest.param(3, {"steps_since_estimate": 1000, "window_index": 0, "has_estimate": True}, id="measured gain"),
        pytest.param(12, {"steps_since_estimate": 1000, "gain_ratio": 4}, id="gain above its prediction"),
        pytest.param(3, {"steps_since_estimate": 1000, "gain_ratio": 0.25}, id="gain below its prediction"),
    ],
)
def test_error_is_estimated_up_to_a_threshold_and_training_continues_above_it(max_excess, fields):
    for excess in (0, 0.5, max_excess):
        assert policy.choose_action(build_status(excess, **fields), CONFIG) is Action.ESTIMATE_ERROR
    for excess in (1.01 * max_excess, 1e6):
        assert policy.choose_action(build_status(excess, **fields), CONFIG) is Action.TRAIN


@pytest.mark.parametrize(
    ("excess", "fields", "expected"),
    [
        pytest.param(3, {}, Action.ESTIMATE_ERROR, id="near the target"),
        pytest.param(30, {"window_index": 0}, Action.ESTIMATE_ERROR, id="guessed gain"),
        pytest.param(1.4, {"is_estimate_current": True}, Action.WIDEN_NETWORK, id="just rejected"),
        pytest.param(1.5, REJECTED, Action.WIDEN_NETWORK, id="within reach of a wider network"),
        pytest.param(1.6, REJECTED, Action.SHORTEN_WINDOW, id="beyond reach of a wider network"),
        pytest.param(
            1.5, REJECTED | {"length_ratio": 1.1}, Action.WIDEN_NETWORK, id="about as long as the previous window"
        ),
        pytest.param(
            1.5, REJECTED | {"length_ratio": 1.2}, Action.SHORTEN_WINDOW, id="longer than the previous window"
        ),
        pytest.param(30, {}, Action.SHORTEN_WINDOW, id="small residual"),
        pytest.param(32, {}, Action.RESTART_WINDOW, id="large residual"),
        pytest.param(1e6, {"was_shortened": True}, Action.WIDEN_NETWORK, id="alternation"),
        pytest.param(
            1.5, REJECTED | {"length_ratio": 2, "was_shortened": True}, Action.WIDEN_NETWORK, id="alternation if longer"
        ),
        pytest.param(1.5, REJECTED | {"widened_parameter_count": 3000}, Action.WIDEN_NETWORK, id="at the size limit"),
        pytest.param(
            1.5, REJECTED | {"widened_parameter_count": 3001}, Action.SHORTEN_WINDOW, id="above the size limit"
        ),
        pytest.param(
            1.5,
            REJECTED | {"widened_parameter_count": 3001, "was_shortened": True},
            Action.SHORTEN_WINDOW,
            id="no alternation",
        ),
    ],
)
def test_stagnation_selects_the_expected_action(excess, fields, expected):
    assert policy.choose_action(build_status(excess, is_stagnating=True, **fields), CONFIG) is expected


@pytest.mark.parametrize(("excess", "expected"), [(29, Action.WIDEN_NETWORK), (31, Action.SHORTEN_WINDOW)])
def test_widening_comes_first_for_a_target_near_the_inherited_noise(excess, expected):
    status = WindowStatus(excess * 1e-8, 1e-8, is_stagnating=True, window_index=2, length_ratio=2)
    assert policy.choose_action(status, CONFIG) is expected


@pytest.mark.parametrize("excess", [0.5, 2, 1e6])
def test_rejected_parameters_are_trained_before_the_next_estimate(excess):
    status = build_status(excess, is_estimate_current=True, has_estimate=True, steps_since_estimate=1000)
    assert policy.choose_action(status, CONFIG) is Action.TRAIN


@pytest.mark.parametrize("excess", NON_FINITE_VALUES)
@pytest.mark.parametrize("was_shortened", [False, True])
def test_non_finite_residual_shortens_the_window_strongly(excess, was_shortened):
    status = build_status(excess, is_stagnating=True, was_shortened=was_shortened)
    assert policy.choose_action(status, CONFIG) is Action.SHORTEN_WINDOW
    assert policy.choose_shortening_factor(status, CONFIG) == 0.3


def test_action_follows_the_given_config():
    status = build_status(4, is_stagnating=True, widened_parameter_count=500)
    assert policy.choose_action(status, replace(CONFIG, max_parameter_count=499)) is Action.SHORTEN_WINDOW
    assert policy.choose_action(status, replace(CONFIG, max_target_excess=4)) is Action.ESTIMATE_ERROR


@pytest.mark.parametrize(
    ("measured_gain", "is_error_small", "expected"),
    [
        pytest.param(0.5, True, 0.5, id="reliable measurement"),
        pytest.param(0.05, True, 0.12, id="measurement below the acceptance slack"),
        pytest.param(50, False, 0.3, id="large error with a high gain"),
        pytest.param(0.05, False, 0.3, id="large error with a low gain"),
        pytest.param(math.inf, True, 0.3, id="infinite measurement"),
        pytest.param(math.nan, True, 0.3, id="undefined measurement"),
    ],
)
def test_retry_gain_uses_the_measurement_only_if_it_is_reliable(measured_gain, is_error_small, expected):
    assert policy.compute_retry_gain(measured_gain, 0.1, is_error_small, CONFIG) == pytest.approx(expected)


def test_rejection_always_lowers_the_target_below_the_current_residual():
    """The target is inversely proportional to the gain, and equals the current residual at `max_admissible_gain`."""
    measured_gains = [0, *GAINS, *NON_FINITE_VALUES]
    for measured_gain, max_admissible_gain, is_error_small in product(measured_gains, GAINS, [False, True]):
        gain = policy.compute_retry_gain(measured_gain, max_admissible_gain, is_error_small, CONFIG)
        assert max_admissible_gain < gain < math.inf


@pytest.mark.parametrize(
    ("measured_gain", "gain", "predicted_gain", "expected"),
    [
        pytest.param(0.5, 0.3, 0.3, 0.5, id="higher measurement"),
        pytest.param(0.25, 0.3, 0.3, 0.25, id="slightly lower measurement"),
        pytest.param(0.01, 0.3, 0.3, 0.21, id="much lower measurement"),
        pytest.param(0.01, 0.9, 0.1, 0.14, id="gain raised by a rejection"),
        pytest.param(0, 1e-3, 1e-3, 1e-3, id="lower limit"),
        pytest.param(50, 0.3, 0.3, 10, id="upper limit"),
    ],
)
def test_next_gain_is_the_measurement_within_bounds(measured_gain, gain, predicted_gain, expected):
    assert policy.predict_next_gain(measured_gain, gain, predicted_gain, CONFIG) == pytest.approx(expected)


def test_next_gain_is_bounded_and_monotonic_in_the_measurement():
    for gain, predicted_gain in product(GAINS, GAINS):
        next_gains = [policy.predict_next_gain(measured_gain, gain, predicted_gain, CONFIG) for measured_gain in GAINS]
        assert next_gains == sorted(next_gains)
        assert next_gains[0] >= CONFIG.min_gain and next_gains[-1] <= CONFIG.max_gain


@pytest.mark.parametrize(
    ("residual_norm", "target_residual", "expected"),
    [
        pytest.param(0.099, 1e-3, 0.6, id="near the target"),
        pytest.param(0.101, 1e-3, 0.3, id="far from the target"),
        pytest.param(0.9e-5, 1e-10, 0.6, id="small residual"),
        pytest.param(1.1e-5, 1e-10, 0.3, id="large residual"),
    ],
)
def test_shortening_is_mild_near_the_target_or_for_a_small_residual(residual_norm, target_residual, expected):
    assert policy.choose_shortening_factor(WindowStatus(residual_norm, target_residual), CONFIG) == expected


@pytest.mark.parametrize(
    ("step_count", "residual_norm", "expected"),
    [
        pytest.param(0, 1e-4, 2, id="no training"),
        pytest.param(19, 1e-4, 1.5**0.5, id="fewer steps than usual"),
        pytest.param(29, 1e-4, 1, id="usual steps"),
        pytest.param(1000, 1e-4, 1, id="more steps than usual"),
        pytest.param(39, 1e-10, 1.5**0.5, id="doubled step budget"),
    ],
)
def test_next_window_is_longer_only_after_few_steps(step_count, residual_norm, expected):
    assert policy.choose_length_growth(step_count, residual_norm, 2, CONFIG) == pytest.approx(expected)
    assert policy.choose_length_growth(step_count, residual_norm, 1.1, CONFIG) == pytest.approx(min(expected, 1.1))


def test_growth_limit_drops_after_shortening_and_recovers_gradually():
    limits = [policy.update_growth_limit(2, True, CONFIG)]
    for _ in range(12):
        limits.append(policy.update_growth_limit(limits[-1], False, CONFIG))
    assert limits == sorted(limits)
    assert (limits[0], limits[-1]) == (1.1, 2) and limits[3] < 1.2


def test_residual_hidden_twice_restarts_the_window():
    assert policy.choose_action(build_status(0.5, hidden_residual_count=1), CONFIG) is Action.ESTIMATE_ERROR
    assert policy.choose_action(build_status(0.5, hidden_residual_count=2), CONFIG) is Action.RESTART_WINDOW


@pytest.mark.parametrize(
    ("residual_norm", "expected"), [(math.inf, 1), (1, 1), (1e-7, 1), (10**-7.5, 1.5), (1e-8, 2), (1e-15, 2), (0, 2)]
)
def test_step_budget_doubles_near_rounding_error(residual_norm, expected):
    assert policy.compute_step_budget_factor(residual_norm, CONFIG) == pytest.approx(expected)
