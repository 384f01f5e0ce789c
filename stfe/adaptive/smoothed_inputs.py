"""The choice of each window's smoothed features and jump responses: their times, accuracy and normalization."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..analysis.data_jumps import find_data_jumps
from ..analysis.problem_analysis import get_analysis
from ..lifting.heat_series import HeatSeries
from ..lifting.interface_inputs import InterfaceInputs, build_interface_inputs
from ..lifting.jump_response import JumpInputs, JumpResponse
from ..lifting.smoothing import (
    SmoothedFeatures,
    build_series_from_grid,
    build_squared_gradient_series,
    count_smoothed_features,
    has_initial_jump,
    replace_smoothed_features,
    split_smoothed_features,
)
from ..pinn.model import Model
from ..pinn.window import InputFeature, Window
from ..symbolic.jets import JetLayout

GOLDEN_RATIO_CONJUGATE = (math.sqrt(5) - 1) / 2  # its multiples modulo 1 are a low-discrepancy sequence
SMOOTHING_TIME_RATIO = 4  # between consecutive copies, which doubles the diffusion length
SMOOTHING_ERROR_DIVISOR = 100  # the truncation error of their series is the target error over this
GRADIENT_ERROR_DIVISOR = 10  # the same for the squared gradient
RESPONSE_ERROR_DIVISOR = 15  # and for a jump response
MAGNITUDE_SAMPLE_COUNT = 256  # points on which time-dependent copies are bounded
MIN_BOUNDED_TIME_FRACTION = 1e-4  # of the window: the earliest time at which they are bounded


@dataclass(frozen=True, eq=False)
class SmoothedInputBuilder:
    """Builds the smoothed features of the window that follows `model`.

    Attributes:
        model: The accepted windows.
        grid: The uniform smoothing grid [points, dim].
        grid_state: The values [1, unknowns, points] on it at the end of `model`, or None before the first window.
        x: Points throughout the domain [points, dim].
        target_errors: The target error of each field, which sets the accuracy of its features.
    """

    model: Model
    grid: Tensor
    grid_state: Tensor | None
    x: Tensor
    target_errors: Sequence[float]

    def attach_features(self, window: Window, copy_count: int) -> Window:
        """Return `window` with `copy_count` smoothed copies of each field, and with its jump responses."""
        window = self._attach_jump_responses(self._update_interface_inputs(window), keep_whitening=False)
        fields = range(window.field_count if copy_count and window.uses_initial_feature else 0)
        return replace_smoothed_features(window, [self._build_features(window, field, copy_count) for field in fields])

    def recompute_features(self, trained: Window) -> Window:
        """Return `trained`, which was trained on slightly different constants, with the features of this problem.

        They keep their times and whitening matrix, because `trained` may have been shortened after those were chosen.
        """
        trained = self._attach_jump_responses(self._update_interface_inputs(trained), keep_whitening=True)
        recomputed = []
        for field, features in enumerate(trained.input_features):
            smoothed, _ = split_smoothed_features(features)
            if smoothed and smoothed.is_time_dependent:
                lifting = self.model.liftings[field]
                assert isinstance(lifting, HeatSeries)
                recomputed.append(replace(smoothed, series=lifting))
            elif smoothed:
                unshortened = replace(trained, t1=trained.t0 + 2 * smoothed.times[-1])
                rebuilt = self._build_features(unshortened, field, len(smoothed.times))
                recomputed.append(replace(rebuilt, whitening_matrix=smoothed.whitening_matrix))
        return replace_smoothed_features(trained, recomputed)

    def _update_interface_inputs(self, window: Window) -> Window:
        """Return `window` with the `InterfaceInputs` of this problem and of its own t0."""
        inputs = iter(build_interface_inputs(self.model.problem, bool(self.model.liftings), window.t0))
        *others, last = window.input_features
        last = tuple(next(inputs) if isinstance(feature, InterfaceInputs) else feature for feature in last)
        return replace(window, input_features=(*others, last))

    def _attach_jump_responses(self, window: Window, keep_whitening: bool) -> Window:
        """Return `window` with the responses to the jumps of the data at its t0, and with their copies.

        A window with the time exponent 1 has not been restarted, and gets none.
        """
        jumps = find_data_jumps(self.model.problem, window.t0) if window.time_exponent < 1 else {}
        responses = {}
        for field, jump in jumps.items():
            assert self.grid_state is not None
            tolerance = self.target_errors[field] / RESPONSE_ERROR_DIVISOR
            responses[field] = JumpResponse.from_jump(jump, self.grid_state[0, field], tolerance)

        def update_feature(field: int, feature: InputFeature) -> InputFeature:
            if not isinstance(feature, JumpInputs):
                return feature
            if field not in responses:
                return JumpInputs(feature.count)
            series = responses[field].series
            assert isinstance(series, HeatSeries)
            if keep_whitening and feature.smoothed:
                return replace(feature, smoothed=replace(feature.smoothed, series=series))
            vanishes_initially = not (jumps[field].changes_value or window.has_initial_loss)
            copies = self._build_lifting_copies(window, field, series, feature.count, vanishes_initially)
            return JumpInputs(feature.count, window.t0, copies)

        input_features = tuple(
            tuple(update_feature(field, feature) for feature in features)
            for field, features in enumerate(window.input_features)
        )
        return replace(window, input_features=input_features, jump_responses=responses)

    def _build_lifting_copies(
        self, window: Window, field: int, lifting: HeatSeries, copy_count: int, vanishes_initially: bool
    ) -> SmoothedFeatures:
        """Return `lifting` at multiples of its time, whitened. If they vanish initially, they are divided by √t."""
        times = tuple(2.0 * SMOOTHING_TIME_RATIO**i for i in range(copy_count))
        copies = SmoothedFeatures(lifting, True, times, torch.empty(0), 0.5 if vanishes_initially else 0.0)
        mid_time = torch.full_like(self.grid[:, 0], window.length / 2)
        values = lifting.evaluate_jet(self.grid, mid_time, JetLayout(lifting.problem.dim, 0))
        copies = copies.whiten(self.grid, mid_time, values, window.scales[field])
        x = self.x[:: len(self.x) // MAGNITUDE_SAMPLE_COUNT]
        exponents = GOLDEN_RATIO_CONJUGATE * torch.arange(len(x)).to(x) % 1
        return copies.limit_magnitude(x, window.length * MIN_BOUNDED_TIME_FRACTION**exponents)  # log-uniform

    def _build_features(self, window: Window, field: int, copy_count: int) -> SmoothedFeatures:
        """Return copies of the initial state of `field`, diffused for up to half the window's length and whitened.

        In a first window with a lifting function, the copies are that function at multiples of t instead.
        """
        model, grid, scale, target_error = self.model, self.grid, window.scales[field], self.target_errors[field]
        component, lifting = model.problem.components[field], model.liftings.get(field)
        diffusivities = get_analysis(model.problem).estimate_diffusivities(field, window.length)
        times = tuple(window.length / 2 / SMOOTHING_TIME_RATIO**i for i in reversed(range(copy_count)))
        mid_time = torch.full_like(grid[:, 0], window.length / 2)
        if isinstance(lifting, HeatSeries) and not model.windows:
            # Under diffusion, a copy without a jump differs from the lifting function by O(√t), and is divided by that.
            vanishes_initially = not (
                window.has_initial_loss or lifting.hyperdiffusivities or has_initial_jump(lifting, scale)
            )
            smoothed = self._build_lifting_copies(window, field, lifting, copy_count, vanishes_initially)
        else:
            grid_state = self.grid_state
            if grid_state is None:
                grid_state = model.evaluate_initial_state(grid, mid_time, JetLayout(component.dim, 0))
            series_error = target_error / SMOOTHING_ERROR_DIVISOR
            values = grid_state[0, field]
            series = build_series_from_grid(component, diffusivities, values, window.t0, times[0], series_error)
            smoothed = SmoothedFeatures(series, is_time_dependent=False, times=times, whitening_matrix=torch.empty(0))
            smoothed = smoothed.whiten(grid, mid_time, grid_state[:, field], scale)

        has_gradient_feature = count_smoothed_features(copy_count, component.dim) > copy_count
        if has_gradient_feature:
            layout = JetLayout(component.dim, 1)
            t = mid_time if smoothed.is_time_dependent else torch.full_like(mid_time, times[0])
            gradient = smoothed.series.evaluate_jet(grid, t, layout)[layout.gradient_channels]
            squared_gradient = build_squared_gradient_series(
                component, diffusivities, gradient, times[0], scale, target_error / GRADIENT_ERROR_DIVISOR
            )
            smoothed = replace(smoothed, squared_gradient=squared_gradient)
        return smoothed
