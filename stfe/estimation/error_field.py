"""The solution of the error equation, as a field that can be evaluated and plotted."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..spectral.field import Field
from ..spectral.mesh import Mesh
from ..symbolic.jets import JetLayout
from ..util.arrays import Array
from .acceptance import CheckResult
from .error_sources import propagate_error
from .propagation import PropagatedError


class ErrorField(Field):
    """The estimate of approximation − exact solution. It is linear in time between the steps of the integration.

    It is NaN from the time at which the integration fails.

    Args:
        check: A result of `check_function` that has kept its estimators.
    """

    error_estimate = math.nan
    label_prefix = "error of "

    def __init__(self, check: CheckResult) -> None:
        self.problem = check.error.problem
        self._times: list[float] = []
        self._steps: list[tuple[Mesh, Array]] = []  # the error [fields, *mesh.shape] at each of the times
        errors: list[Array] = []
        trajectories = propagate_error(check.estimators, check.mismatch.mesh, check.mismatch.values, errors.append)
        for estimator, trajectory in zip(check.estimators, trajectories, strict=True):
            self._times += trajectory.times[: len(errors)]
            self._steps += [(estimator.mesh, -error) for error in errors]
            if len(errors) < len(trajectory.times):
                self._times.append(self.problem.t_end)
                self._steps.append((estimator.mesh, math.nan * errors[0]))
                break
            errors.clear()

    @property
    def time_derivative_start(self) -> float:
        """The equation does not supply the time derivative of an error."""
        return -math.inf

    def evaluate_jet(self, x: Tensor, point_indices: Tensor, t: Tensor, layout: JetLayout) -> Tensor:
        """Return the values [1, fields, points] at `(x[point_indices], t)`. Raise ValueError for derivatives."""
        if layout.channel_count > 1:
            raise ValueError("An estimated error has no derivatives. Differentiate result.approximation instead.")
        points, times = x[point_indices].numpy(), t.numpy()
        values = np.zeros((self.problem.operator.field_count, len(times)))
        step_indices = np.searchsorted(self._times, times).clip(1, len(self._times) - 1)
        for step_index in np.unique(step_indices):
            rows = np.flatnonzero(step_indices == step_index)
            fraction = np.interp(times[rows], self._times[step_index - 1 : step_index + 1], (0, 1))
            ends = zip(self._steps[step_index - 1 : step_index + 1], (1 - fraction, fraction), strict=True)
            for (mesh, error), weight in ends:
                values[:, rows] += weight * mesh.interpolate_at(error, points[rows], [0] * self.problem.dim)
        return torch.from_numpy(values)[None]

    def rescale_error(self, check: CheckResult) -> PropagatedError:
        """Return the error of `check` relative to the scales of approximation − error, as the definition of `tol` is.

        The scales of a poor approximation itself can be arbitrarily large or small.
        """
        if not math.isfinite(check.error.absolute_error):
            return check.error
        square_integral, ranges = np.zeros(self.problem.operator.field_count), []
        for estimator in check.estimators:
            samples, mesh = estimator.samples, estimator.mesh
            coordinates = dict(zip(self.problem.axes, mesh.coordinates, strict=True))
            coordinates["t"] = samples.times.reshape(-1, *[1] * self.problem.dim)
            fields = samples.fields - np.stack(self.evaluate_formulas(self.problem.field_names, coordinates))
            square_integral += samples.integrate_mean_square(fields)
            ranges += [function(fields.reshape(len(fields), -1), 1) for function in (np.min, np.max)]
        solution_range = np.stack([np.min(ranges, 0), np.max(ranges, 0)])
        return replace(check.error, solution_square_integral=square_integral, solution_range=solution_range)
