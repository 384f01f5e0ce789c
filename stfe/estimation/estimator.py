"""The error estimate of a model. For a parametric problem, it is the maximum over several parameter instances."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ..analysis.problem_analysis import get_analysis
from ..lifting.parameter_inputs import ParameterSlice
from ..pinn.model import Model
from ..pinn.window import Window
from ..spectral.mesh import Mesh
from ..spectral.segment import Segment
from ..symbolic.jets import JetLayout
from ..util.arrays import Array
from .acceptance import check_function
from .instance_search import choose_initial_instances, search_worst_instances
from .propagation import ErrorContribution, PropagatedError, compute_amplification
from .window_segments import SegmentBuilder

DEFAULT_EXPECTED_ERROR = 1e-4  # relative to the error scale, for a model that was trained without a tolerance
# Of the mesh, in 1D, 2D and 3D. The estimates of training only steer it; the acceptance check has the full resolution.
TRAINING_COARSENING_FACTORS = (1, 2, 4)
REGULARIZATION_MARGIN = 0.3  # the margin of `regularize_operator`, as a fraction of the target error


class WindowErrorSummary(NamedTuple):
    """A window's weighted rms residual, and the rms error that it alone causes at its end, in the units of u."""

    residual_rms: float
    final_local_error: float


@dataclass(frozen=True, eq=False)
class InstanceEstimate:
    """The error estimate of one parameter instance.

    Attributes:
        parameter_values: The instance. Empty for a problem without parameter ranges, which is its own only instance.
        model: The model restricted to the instance.
        initial_contribution: As in `CheckResult`. Only the acceptance check measures it.
    """

    parameter_values: Mapping[str, float]
    model: Model
    error: PropagatedError
    segment_builder: SegmentBuilder
    initial_contribution: float = 0.0

    @classmethod
    def create_initial(
        cls, model: Model, parameter_values: Mapping[str, float], field_units: Sequence[float]
    ) -> InstanceEstimate:
        """Return the estimate at t = 0, whose only errors are the truncation errors of the lifting functions."""
        instance_model = _restrict_model(model, parameter_values)
        liftings = instance_model.liftings
        remainders = [liftings[field].truncation_error if field in liftings else 0 for field in range(len(field_units))]
        zero_error = PropagatedError.create_initial(instance_model.problem, field_units)
        error = replace(zero_error, initial_remainder=np.array(remainders, dtype=float))
        return cls(parameter_values, instance_model, error, SegmentBuilder())

    def add_window(
        self, window: Window, min_residual_rms: float, regularization_margin: float, amplification: float
    ) -> tuple[InstanceEstimate, InstanceEstimate, WindowErrorSummary]:
        """Apply `ErrorEstimate.add_window` to this instance."""
        segment = self.segment_builder.build_segment(self.model, window)
        compute_jump = cache(partial(self._compute_jump, segment)) if window.has_initial_loss else None
        coarsening_factor = TRAINING_COARSENING_FACTORS[self.model.problem.dim - 1]
        estimator = self.error.resolve_segment(
            segment, compute_jump, regularization_margin, amplification, min_residual_rms, None, coarsening_factor
        )
        refined = replace(self, error=self.error.interpolate_to(estimator.mesh))
        error = _add_truncation_errors(self.error.add_segment(estimator), [window])
        extended = replace(self, model=self.model.append_window(window), error=error)
        final_local_error = estimator.compute_norm(estimator.local_error.rms_errors[-1])
        return refined, extended, WindowErrorSummary(estimator.residual_rms, final_local_error)

    def _compute_jump(self, segment: Segment, mesh: Mesh) -> Array:
        """Return the model's final state, or the initial condition, minus `segment` at `segment.t0`, on `mesh`."""
        problem = self.model.problem
        equation = problem.equation
        if self.model.windows:
            previous_segment = self.segment_builder.build_segment(self.model.truncate(-1), self.model.windows[-1])
            expected = previous_segment.sample_values(mesh, segment.t0, equation.layout)
        else:
            initial_jets = equation.evaluate_initial_jets(mesh.points, JetLayout(problem.dim, 0))
            expected = initial_jets[0].unflatten(-1, mesh.shape).numpy()
        return (expected - segment.sample_values(mesh, segment.t0, equation.layout))[: problem.operator.field_count]


@dataclass(frozen=True, eq=False)
class ErrorEstimate:
    """The estimated error of a model up to the end of its last window. Each property is the worst over `instances`.

    Training builds an estimate window by window, with `create_initial` and `add_window`. That assumes that the lifting
    function and the hard constraint on the initial condition are correct; `from_acceptance_check` assumes neither.

    An error *in the units of u* is the norm sqrt(Σ (e_i / field_units[i])²) of the errors e_i of the fields.
    """

    model: Model
    instances: tuple[InstanceEstimate, ...]

    @classmethod
    def create_initial(
        cls,
        model: Model,
        additional_instances: Sequence[Mapping[str, float]] = (),
        field_units: Sequence[float] | None = None,
    ) -> ErrorEstimate:
        """Return the estimate at t = 0, for the instances of `choose_initial_instances` and `additional_instances`.

        Either `model` has no windows, or the caller restores their errors from a checkpoint. `field_units` defaults
        to those of `ProblemAnalysis.scales`.
        """
        instances = (*choose_initial_instances(model.problem), *additional_instances)
        units = get_analysis(model.problem).scales.field_units if field_units is None else field_units
        return cls(model, tuple(InstanceEstimate.create_initial(model, values, units) for values in instances))

    @classmethod
    def from_acceptance_check(
        cls, model: Model, target_error: float | None = None, training: ErrorEstimate | None = None
    ) -> ErrorEstimate:
        """Apply the acceptance check to `model`; for a parametric problem, to the worst instances that a search finds.

        Args:
            model: The trained model.
            target_error: The expected rms error, in the units of u. It only controls the resolution of the check.
            training: The estimate from training. It supplies the units, the amplifications and the initial instances.

        Raises:
            NotConverged: As `check_function` does.
        """
        expected_error = target_error or DEFAULT_EXPECTED_ERROR * get_analysis(model.problem).scales.error_scale
        field_units = (training or get_analysis(model.problem).scales).field_units
        if training:
            times, amplifications = compute_amplification(training.contributions)
            initial_instances = [instance.parameter_values for instance in training.instances]
        else:
            times, amplifications = [0.0], [1.0]
            initial_instances = choose_initial_instances(model.problem)
        get_amplification: Callable[[float], float] = partial(np.interp, xp=times, fp=amplifications)
        margin = REGULARIZATION_MARGIN * expected_error
        estimates: list[InstanceEstimate] = []

        def check_instance(values: Mapping[str, float]) -> float:
            instance_model = _restrict_model(model, values)
            segments = SegmentBuilder().build_all_segments(instance_model)
            problem = instance_model.problem
            result = check_function(problem, segments, expected_error, margin, get_amplification, field_units)
            error = _add_truncation_errors(result.error, model.windows)
            estimates.append(
                InstanceEstimate(values, instance_model, error, SegmentBuilder(), result.initial_contribution)
            )
            return error.relative_error

        search_worst_instances(model, initial_instances, check_instance)
        return cls(model, tuple(estimates))

    def add_window(
        self, window: Window, min_residual_rms: float, regularization_margin: float, amplification: float
    ) -> tuple[ErrorEstimate, ErrorEstimate, WindowErrorSummary]:
        """Propagate the error through the next window. `PropagatedError.resolve_segment` describes the arguments.

        Returns:
            This estimate on the refined meshes, the estimate with `window` added, and the summary of `window`.
        """
        if len(self.instances) > 1:
            min_residual_rms = 0.0  # the bound holds over the parameter ranges, and not for each instance
        results = [
            instance.add_window(window, min_residual_rms, regularization_margin, amplification)
            for instance in self.instances
        ]
        refined_instances, extended_instances, summaries = zip(*results, strict=True)
        return (
            ErrorEstimate(self.model, refined_instances),
            ErrorEstimate(self.model.append_window(window), extended_instances),
            WindowErrorSummary(*np.max(summaries, 0).tolist()),
        )

    @property
    def worst_instance(self) -> InstanceEstimate:
        """The instance with the largest relative error."""
        return self.instances[int(np.argmax([instance.error.relative_error for instance in self.instances]))]

    @property
    def contributions(self) -> tuple[ErrorContribution, ...]:
        """The contribution of each segment, with each attribute maximized over the instances."""
        # If the time of a discontinuity depends on a parameter, the instances can have different segments.
        segment_count = len(self.instances[0].error.contributions)
        fields = [
            [astuple(contribution) for contribution in instance.error.contributions]
            for instance in self.instances
            if len(instance.error.contributions) == segment_count
        ]
        return tuple(ErrorContribution(*maxima) for maxima in np.max(fields, 0).tolist())

    @property
    def relative_error_curve(self) -> tuple[list[float], list[float]]:
        """Times, and at each the largest rms error of a field over the domain, relative to that field's scale."""
        first, *others = (instance.error for instance in self.instances)
        curves = [first.relative_rms_errors]
        curves += [np.interp(first.times, error.times, error.relative_rms_errors) for error in others]
        return list(first.times), np.max(curves, 0).tolist()

    @property
    def weighted_final_error(self) -> float:
        """The growth-weighted rms error over the domain at the end of the last window, in the units of u."""
        return max(instance.error.weighted_final_error for instance in self.instances)

    @property
    def field_units(self) -> tuple[float, ...]:
        """For each field, the error that is equivalent to an error of 1 in the units of u."""
        return self.instances[0].error.field_units

    @property
    def field_scales(self) -> tuple[float, ...]:
        """The scale of each field that `tol` is relative to, in its own units: the smallest over the instances."""
        return tuple(np.min([instance.error.field_scales for instance in self.instances], 0).tolist())

    @property
    def error_scale(self) -> float:
        """The smallest of `field_scales`, in the units of u."""
        return min(instance.error.error_scale for instance in self.instances)

    @property
    def field_errors(self) -> tuple[float, ...]:
        """The relative error of each field."""
        return tuple(np.max([instance.error.field_errors for instance in self.instances], 0).tolist())

    @property
    def absolute_error(self) -> float:
        """The rms error over space and time, in the units of u."""
        return max(instance.error.absolute_error for instance in self.instances)

    @property
    def relative_error(self) -> float:
        """The estimate of the error that `tol` bounds: the largest of `field_errors`."""
        return self.worst_instance.error.relative_error


def _add_truncation_errors(error: PropagatedError, windows: Sequence[Window]) -> PropagatedError:
    """Return `error` with those of the jump responses of `windows`. They decay before any sample of a residual."""
    remainders = error.initial_remainder.copy()
    for window in windows:
        for field, response in window.jump_responses.items():
            remainders[field] = np.hypot(remainders[field], response.truncation_error)
    return replace(error, initial_remainder=remainders)


def _restrict_model(model: Model, parameter_values: Mapping[str, float]) -> Model:
    """Return the model of one parameter instance, or `model` itself if `parameter_values` is empty."""
    return ParameterSlice.from_model(model, parameter_values) if parameter_values else model
