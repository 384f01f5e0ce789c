"""Input features from heat-kernel-smoothed copies of a window's initial state.

They give the pointwise network information on a neighbourhood. They are only inputs, so their errors do not enter the
solution, and a coarse series is sufficient.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..analysis.problem_analysis import get_analysis
from ..pde.problem import Problem
from ..pinn.window import InputFeature, Window
from ..symbolic.jets import JetLayout
from .eigenbasis import compute_amplitudes
from .heat_series import HeatSeries, build_bases
from .projection import find_truncation_slices, project_field

GRID_POINT_COUNTS = (4097, 257, 49)  # on each axis of the uniform smoothing grid, by dimension
MIN_DECAY_EXPONENT = 8.0  # of the highest mode of that grid, in the least smoothed copy
MIN_RELATIVE_AMPLITUDE = 1e-3  # of the window's scale: the smallest difference that is normalized to 1
MAX_FEATURE_MAGNITUDE = 3.0  # at any time of the window
MIN_JUMP_CHANGE_RATIO = 0.7  # between 1 for a discontinuity and 1/2 for a derivative discontinuity


@dataclass(frozen=True, eq=False)
class SmoothedFeatures:
    """An `InputFeature`: linear combinations of the differences between smoothed copies and the initial state.

    Attributes:
        series: The heat series of the window's initial state.
        is_time_dependent: Whether the initial state is `series` itself, as the lifting function in the first window.
        times: The smoothing time of each copy. If `is_time_dependent`, they are factors of t instead, so that the
            copies have layers of a width proportional to √t, as the lifting function has.
        whitening_matrix: The map [copies, copies] from the differences to the features.
        time_exponent: The features are divided by this power of t, with which they would otherwise vanish.
        squared_gradient: A series whose value at t = 1 is the smoothed squared gradient of the first copy. It is one
            more feature.
    """

    series: HeatSeries
    is_time_dependent: bool
    times: tuple[float, ...]
    whitening_matrix: Tensor
    time_exponent: float = 0.0
    squared_gradient: HeatSeries | None = None

    @property
    def count(self) -> int:
        """The number of features."""
        return len(self.times) + (0 if self.squared_gradient is None else 1)

    @property
    def vanishing_count(self) -> int:
        """The number of leading features that are defined as zero at t = 0."""
        return len(self.times)

    def evaluate_jets(self, problem: Problem, x: Tensor, t: Tensor, state: Tensor, layout: JetLayout) -> Tensor:
        """Return `compute_jets`, with the signature of `InputFeature`."""
        return self.compute_jets(x, t, state, layout)

    def compute_jets(self, x: Tensor, t: Tensor, state: Tensor, layout: JetLayout) -> Tensor:
        """Return the jets [channels, features, points], given the jet `state` of the window's initial state."""
        time_factor = t if self.is_time_dependent else torch.ones_like(t)
        copies = torch.stack([self.series.evaluate_jet(x, time * time_factor, layout) for time in self.times], 1)
        # The slice 1:2 is the time derivative, and is empty if the layout has only values.
        if self.is_time_dependent:
            copies[1:2] *= t.new_tensor(self.times)[:, None]
        else:
            copies[1:2] *= 0
        features = self.whitening_matrix @ copies.sub_(state[:, None])
        if self.time_exponent:
            features[1:2] -= self.time_exponent / t * features[:1]
            features /= t**self.time_exponent
        if self.squared_gradient is None:
            return features
        squared_gradient = self.squared_gradient.evaluate_jet(x, torch.ones_like(t), layout)
        squared_gradient[1:2] = 0
        return torch.cat([features, squared_gradient[:, None]], 1)

    def whiten(self, x: Tensor, t: Tensor, state: Tensor, scale: float) -> SmoothedFeatures:
        """Return a copy whose features are orthogonal on the points x, by Gram–Schmidt, and at most 1 in magnitude.

        Args:
            x: The points [points, dim].
            t: The same time for every point: [points].
            state: The values [1, points] of the window's initial state.
            scale: The window's scale of u.
        """
        matrix = torch.eye(len(self.times)).to(x) / scale
        unwhitened = replace(self, whitening_matrix=matrix * scale)
        differences = unwhitened.compute_jets(x, t, state, JetLayout(x.shape[1], 0))[0]
        for index, row in enumerate(matrix):  # each row is modified in place
            for earlier_row in matrix[:index]:
                earlier_feature = earlier_row @ differences
                projection = row @ differences @ earlier_feature / (earlier_feature @ earlier_feature + 1e-30)
                row -= projection * earlier_row
            min_magnitude = MIN_RELATIVE_AMPLITUDE * scale * row.abs().max() / t[0] ** self.time_exponent
            row /= max((row @ differences).abs().max(), min_magnitude)
        return replace(self, whitening_matrix=matrix)

    def limit_magnitude(self, x: Tensor, t: Tensor) -> SmoothedFeatures:
        """Return a copy whose time-dependent features are at most `MAX_FEATURE_MAGNITUDE` at the points (x, t).

        If the initial state decays quickly, they are much larger at early times than at the time of the whitening.
        """
        layout = JetLayout(x.shape[1], 0)
        features = self.compute_jets(x, t, self.series.evaluate_jet(x, t, layout), layout)[0, : len(self.times)]
        divisors = (features.abs().amax(1, keepdim=True) / MAX_FEATURE_MAGNITUDE).clamp(min=1)
        return replace(self, whitening_matrix=self.whitening_matrix / divisors)


def split_smoothed_features(
    features: tuple[InputFeature, ...],
) -> tuple[SmoothedFeatures | None, tuple[InputFeature, ...]]:
    """Return the smoothed features among the input `features` of one field, if it has them, and the others."""
    if features and isinstance(features[0], SmoothedFeatures):
        return features[0], features[1:]
    return None, features


def replace_smoothed_features(window: Window, smoothed: Sequence[SmoothedFeatures] = ()) -> Window:
    """Return `window` with one of `smoothed` as the first input feature of each field, or without such features."""
    others = [split_smoothed_features(features)[1] for features in window.input_features]
    if smoothed:
        others = [(first, *features) for first, features in zip(smoothed, others, strict=True)]
    return replace(window, input_features=tuple(others))


def count_smoothed_features(copy_count: int, dim: int) -> int:
    """Return the number of features for `copy_count` smoothed copies, including the squared gradient in 2D and 3D.

    In 1D, the RBF embedding locates steep gradients at no greater cost.
    """
    has_squared_gradient = copy_count > 0 and dim > 1
    return copy_count + 1 if has_squared_gradient else copy_count


def has_initial_jump(series: HeatSeries, scale: float, min_change_ratio: float = MIN_JUMP_CHANGE_RATIO) -> bool:
    """Return whether `series` is discontinuous at t = 0, in the interior or against a Dirichlet value.

    The test compares the changes over two early time intervals on the smoothing grid, so it cannot distinguish a
    discontinuity from a layer thinner than the grid spacing. Changes below 1e-6 `scale` are ignored.
    """
    problem = series.problem
    point_count = GRID_POINT_COUNTS[problem.dim - 1]
    x = problem.geometry.build_uniform_grid(point_count).to(series.coefficients.device)
    cell_diffusion_time = min(
        ((upper - lower) / point_count) ** 2 / diffusivity
        for (lower, upper), diffusivity in zip(problem.geometry.bounds, series.diffusivities, strict=True)
        if diffusivity
    )
    layout = JetLayout(problem.dim, 0)
    times = [cell_diffusion_time * 4**i for i in range(3)]
    u = torch.cat([series.evaluate_jet(x, torch.full_like(x[:, 0], time), layout) for time in times])
    early_change, late_change = u.diff(dim=0).abs().amax(1)
    return bool(early_change > max(min_change_ratio * late_change, 1e-6 * scale))


def build_squared_gradient_series(
    problem: Problem,
    diffusivities: Sequence[float],
    gradient: Tensor,
    smoothing_time: float,
    scale: float,
    tolerance: float,
) -> HeatSeries:
    """Return a series whose value at t = 1 is the normalized |gradient|², smoothed for `smoothing_time`.

    Smoothing does not commute with a nonlinear function f(u), and the difference is proportional to this quantity.

    Args:
        problem: The problem.
        diffusivities: The diffusivity along each axis.
        gradient: The gradient [dim, points] on the smoothing grid.
        smoothing_time: The time for which the heat equation is applied.
        scale: The window's scale of u.
        tolerance: The rms truncation error, in the units of u; it is divided by `scale`.
    """
    squared_gradient = (gradient**2).sum(0)
    max_length = max(upper - lower for lower, upper in problem.geometry.bounds)
    squared_gradient /= max(float(squared_gradient.max()), (MIN_RELATIVE_AMPLITUDE * scale / max_length) ** 2)
    series = build_series_from_grid(
        get_analysis(problem).homogeneous_problem,
        diffusivities,
        squared_gradient,
        t=0.0,
        smoothing_time=smoothing_time,
        tolerance=tolerance / scale,
    )
    return replace(series, diffusivities=[smoothing_time * diffusivity for diffusivity in series.diffusivities])


def build_series_from_grid(
    problem: Problem, diffusivities: Sequence[float], u: Tensor, t: float, smoothing_time: float, tolerance: float
) -> HeatSeries:
    """Return the heat series of a state that is given on the smoothing grid.

    Args:
        problem: The problem that defines the domain and the boundary conditions.
        diffusivities: The diffusivity along each axis. Each is increased if the highest mode of the grid would not
            decay by `MIN_DECAY_EXPONENT` within `smoothing_time`.
        u: The values [points] on the grid of `GRID_POINT_COUNTS`.
        t: The time of the state, at which the boundary data are evaluated.
        smoothing_time: The earliest time at which the series will be evaluated.
        tolerance: The rms truncation error at `smoothing_time`.
    """
    bounds = problem.geometry.bounds
    point_count = GRID_POINT_COUNTS[problem.dim - 1]
    grid_values = u.cpu().view([point_count] * problem.dim)

    def get_grid_values(variables: dict[str, Tensor]) -> Tensor:
        indices = tuple(
            ((variables[name] - lower) / (upper - lower) * (point_count - 1)).round().long()
            for name, (lower, upper) in problem.domain.items()
        )
        return grid_values[indices]

    trapezoid_weights = grid_values.new_full((point_count,), 1 / (point_count - 1))
    trapezoid_weights[[0, -1]] /= 2
    rules = [(torch.linspace(*ends, point_count, dtype=torch.float64), trapezoid_weights) for ends in bounds]
    min_diffusivities = [
        MIN_DECAY_EXPONENT / smoothing_time * ((upper - lower) / (math.pi * point_count)) ** 2
        for lower, upper in bounds
    ]
    diffusivities = tuple(map(max, diffusivities, min_diffusivities, strict=True))
    bases = build_bases(problem, point_count - 2, diffusivities)
    coefficients = project_field(problem, bases, rules, get_grid_values, t)

    smoothed_amplitudes = compute_amplitudes(bases, coefficients)
    for basis in bases:  # each iteration moves its axis to the end, which finally restores the order
        smoothed_amplitudes = smoothed_amplitudes.movedim(0, -1) * (-basis.decay_rates * smoothing_time).exp()

    # Round off the bits that are negligible after smoothing, so that a saved file compresses well.
    amplitude_cutoff = tolerance / 100
    resolution = (amplitude_cutoff * coefficients / smoothed_amplitudes).nan_to_num(1, 1, 1)
    quantization_step = resolution.log2().floor().exp2()
    coefficients = (coefficients / quantization_step).round() * quantization_step
    retained = find_truncation_slices(smoothed_amplitudes**2, tolerance**2, bases)
    coefficients = coefficients[retained].contiguous().to(u.device)
    return HeatSeries(problem, diffusivities, coefficients, amplitude_cutoff=amplitude_cutoff, corner_jump_time=t)
