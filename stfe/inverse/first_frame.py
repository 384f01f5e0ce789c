"""A noisy first frame as the initial condition: its denoised values, and the errors that its noise causes later.

The frame is denoised by a Wiener filter in the eigenvectors of a difference operator, with a power law for the spectrum
of the signal. The error equation propagates the remaining error: its smoothest modes one by one, and the others as
random draws.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
import scipy
from numpy.typing import NDArray

from ..analysis.problem_analysis import get_analysis
from ..estimation.acceptance import check_function
from ..estimation.error_field import ErrorField
from ..estimation.estimator import REGULARIZATION_MARGIN
from ..estimation.segment_estimator import SegmentErrorEstimator
from ..estimation.window_segments import SegmentBuilder
from ..pde.problem import Problem
from ..solution import Solution
from ..spectral.mesh import apply_along_axis
from ..tabulated.samples import MAX_END_GAP, Samples
from ..util.arrays import Array, compute_rms
from .iterate import InitialErrors
from .knots import build_difference_matrix
from .observations import Observations

DIFFERENCE_ORDER = 3
MIN_AXIS_SIZE, MAX_AXIS_SIZE = 8, 2048  # pixels along an axis; its eigenvectors are a dense matrix
NOISE_QUANTILE = 0.75  # the modes above this quantile of the roughness are taken to be noise
MAX_NOISE_RATIO = 1.5  # of the first frame to the later ones: any excess is fine structure of the initial condition
MAX_MODE_COUNT = 96  # of each field: the modes with the largest errors, which the later frames correct
MIN_MODE_ERROR = 0.1  # relative to the largest: a mode with a smaller error is left to the draws
DRAW_COUNT = 16
MATCH_TOLERANCE = 1e-6  # relative: an initial condition this close to the first frame is that frame


@dataclass(frozen=True, eq=False)
class DenoisedFrame:
    """The posterior distribution of one field at t = 0.

    Attributes:
        nodes: The coordinates of the pixels, by axis.
        eigenvectors: For each axis, the orthonormal matrix [pixels, modes].
        coefficients: The posterior mean of each mode.
        stds: Its posterior standard deviation.
    """

    problem: Problem
    nodes: dict[str, Array]
    eigenvectors: list[Array]
    coefficients: Array
    stds: Array

    @classmethod
    def from_frames(cls, problem: Problem, nodes: dict[str, Array], frames: Array) -> DenoisedFrame:
        """Denoise the first of `frames` [times, *axes]. The others, if they are complete, bound its noise level."""
        eigenvectors, axis_roughness = [], []
        for axis, (name, axis_nodes) in enumerate(nodes.items()):
            length = float(np.ptp(problem.domain[name]))
            is_wrapped = (
                problem.geometry.is_periodic(axis) and np.ptp(axis_nodes) < length - np.diff(axis_nodes).min() / 2
            )
            matrix = build_difference_matrix(axis_nodes, DIFFERENCE_ORDER, length if is_wrapped else None)
            _, singular_values, vectors = np.linalg.svd(matrix * math.sqrt(len(axis_nodes)))
            eigenvectors.append(vectors.T)
            wavenumbers = np.r_[singular_values, np.zeros(len(axis_nodes) - len(matrix))] ** (1 / DIFFERENCE_ORDER)
            axis_roughness.append((wavenumbers / length) ** 2)
        roughness = reduce(np.add.outer, axis_roughness)
        first, *later = (_apply_matrices([vectors.T for vectors in eigenvectors], frame) for frame in frames)
        is_noise = roughness >= np.quantile(roughness, NOISE_QUANTILE)
        later_noises = [compute_rms(frame[is_noise]) for frame in later if np.isfinite(frame).all()]
        noise = min(compute_rms(first[is_noise]), MAX_NOISE_RATIO * np.median(later_noises or [math.inf]))
        gains = _compute_wiener_gains(first / noise, roughness) if noise else np.ones_like(first)
        return cls(problem, nodes, eigenvectors, gains * first, noise * np.sqrt(gains))

    def build_samples(self) -> Samples:
        """Return the denoised frame. Cell centres are extended to the boundary."""
        grid = {}
        for axis, (name, nodes) in enumerate(self.nodes.items()):
            (lower, upper), spacings = self.problem.domain[name], np.diff(nodes)[[0, -1]]
            gaps = np.array([nodes[0] - lower, upper - nodes[-1]]) / spacings
            is_periodic = self.problem.geometry.is_periodic(axis)
            if not is_periodic and gaps.max() >= 1 + MAX_END_GAP:
                raise ValueError(
                    f"The unmasked pixels of the first frame cover {name} from {nodes[0]:.7g} to {nodes[-1]:.7g}, and "
                    f"not the domain's ({lower:.7g}, {upper:.7g}). Shrink the domain, or give the initial condition."
                )
            is_extended = (gaps > MAX_END_GAP) & (not is_periodic)
            grid[name] = np.union1d(nodes, np.array([lower, upper])[is_extended])
        return Samples(self._interpolate_modes(self.coefficients, list(grid.values())), **grid)

    @cached_property
    def _leading_indices(self) -> NDArray[np.intp]:
        """The flat indices of the modes with the largest errors."""
        indices = np.argsort(-self.stds, axis=None, kind="stable")[:MAX_MODE_COUNT]
        return indices[self.stds.flat[indices] > MIN_MODE_ERROR * self.stds.max()]

    def iterate_leading_errors(self, grid: Sequence[Array]) -> Iterator[Array]:
        """Yield one standard deviation of each of the modes with the largest errors, on the tensor-product `grid`."""
        for index in self._leading_indices:
            coefficients = np.zeros_like(self.stds)
            coefficients.flat[index] = self.stds.flat[index]
            yield self._interpolate_modes(coefficients, grid)

    def draw_remaining_error(self, grid: Sequence[Array], generator: np.random.Generator) -> Array:
        """Return a random error in the other modes."""
        coefficients = generator.normal(0, self.stds)
        coefficients.flat[self._leading_indices] = 0
        return self._interpolate_modes(coefficients, grid)

    def _interpolate_modes(self, coefficients: Array, grid: Sequence[Array]) -> Array:
        """Return the spline through the frame that has these `coefficients`, on the tensor-product `grid`."""
        values = _apply_matrices(self.eigenvectors, coefficients)
        for axis, (nodes, points) in enumerate(zip(self.nodes.values(), grid, strict=True)):
            values = scipy.interpolate.make_interp_spline(nodes, values, axis=axis)(points)
        return values


@dataclass(frozen=True)
class FirstFrame:
    """The fields whose initial condition is the first frame of the observations.

    Attributes:
        frames: The denoised frame of each such field, by name.
        seed: The seed of the random errors.
    """

    frames: dict[str, DenoisedFrame]
    seed: int

    @classmethod
    def find(cls, problem: Problem, observations: Observations, seed: int) -> FirstFrame | None:
        """Return the fields of `problem` whose initial condition is unknown or equals a complete frame at t = 0.

        Returns:
            None if there is no such field, or if the initial condition is unknown and a field has no such frame.

        Raises:
            ValueError: If the frame has too few or too many pixels along an axis.
        """
        grid, images = observations.arrange_as_images()
        times = grid.pop("t")
        images = {
            name: frames
            for name, frames in images.items()
            if not times[0] and np.isfinite(frames[0]).all() and _is_initial_state(problem, name, grid, frames[0])
        }
        if not images or (problem.initial is None and len(images) < len(problem.field_names)):
            return None
        if not all(MIN_AXIS_SIZE <= len(nodes) <= MAX_AXIS_SIZE for nodes in grid.values()):
            raise ValueError(
                f"As the initial condition, the first frame must have {MIN_AXIS_SIZE} to {MAX_AXIS_SIZE:,} pixels "
                f"along each axis; got {' × '.join(str(len(nodes)) for nodes in grid.values())}. Resample the frames."
            )
        return cls({name: DenoisedFrame.from_frames(problem, grid, frames) for name, frames in images.items()}, seed)

    def apply_to(self, problem: Problem) -> Problem:
        """Return `problem` with the denoised frames as the initial condition of their fields."""
        samples = {name: frame.build_samples() for name, frame in self.frames.items()}
        return replace(problem, initial={**problem.initial_by_field, **samples})

    def propagate_noise(self, solution: Solution, observations: Observations) -> InitialErrors:
        """Return the errors of `solution` at the `observations` that are due to the errors of the frames."""
        problem = solution.problem
        expected_error = solution.settings["tol"] * get_analysis(problem).scales.error_scale
        segments = SegmentBuilder().build_all_segments(solution.model)
        check = check_function(
            problem, segments, expected_error, REGULARIZATION_MARGIN * expected_error, keep_estimators=True
        )
        estimators = tuple(
            SegmentErrorEstimator(item.samples.with_sources(*np.zeros((2, *item.samples.residuals.shape))), 0.0)
            for item in check.estimators
        )
        mesh, generator = estimators[0].mesh, np.random.default_rng(self.seed)
        grid = [axis_mesh.nodes for axis_mesh in mesh.axis_meshes]

        def propagate_error(errors: Mapping[str, Array]) -> Array:
            values = np.stack([errors.get(name, np.zeros(mesh.shape)) for name in problem.field_names])
            mismatch = replace(check.mismatch, mesh=mesh, values=values)
            return observations.evaluate(ErrorField(replace(check, mismatch=mismatch, estimators=estimators)))

        frames = self.frames.items()
        modes = [propagate_error({name: mode}) for name, frame in frames for mode in frame.iterate_leading_errors(grid)]
        draws = [
            propagate_error({name: frame.draw_remaining_error(grid, generator) for name, frame in frames})
            for _ in range(DRAW_COUNT)
        ]
        columns = np.asarray_chkfinite([*modes, *draws]).T
        return InitialErrors(problem, columns[:, : len(modes)], columns[:, len(modes) :] / math.sqrt(DRAW_COUNT))


def _is_initial_state(problem: Problem, name: str, grid: Mapping[str, Array], frame: Array) -> bool:
    """Return whether the initial condition of the field `name` is unknown, or is samples that contain `frame`."""
    initial = problem.initial_by_field[name]
    if not isinstance(initial, Samples):
        return initial is None
    pairs = zip(initial.coordinates.values(), grid.values(), strict=True)
    indices = [np.rint(np.interp(points, nodes, np.arange(len(nodes)))).astype(int) for nodes, points in pairs]
    return bool(np.abs(initial.values[np.ix_(*indices)] - frame).max() <= MATCH_TOLERANCE * np.abs(frame).max())


def _apply_matrices(matrices: Sequence[Array], values: Array) -> Array:
    for axis, matrix in enumerate(matrices):
        values = apply_along_axis(matrix, values, axis)
    return values


def _compute_wiener_gains(coefficients: Array, roughness: Array) -> Array:
    """Return the gain of each mode, for `coefficients` with noise of variance 1.

    The variance of the signal is a power of `roughness`, whose factor and exponent maximize the likelihood.
    """
    is_penalized = roughness > 1e-6 * roughness.max()
    logarithms, squares = np.log(roughness[is_penalized] / roughness.max()), coefficients[is_penalized] ** 2

    def compute_deviance(parameters: Array) -> float:
        log_variances = np.logaddexp(parameters[0] - parameters[1] * logarithms, 0)
        return float(np.mean(log_variances + squares * np.exp(-log_variances)))

    offset, exponent = scipy.optimize.minimize(compute_deviance, [0, 2], bounds=[(-100, 100), (0, 10)]).x
    gains = np.ones_like(roughness)
    gains[is_penalized] = scipy.special.expit(offset - exponent * logarithms)
    return gains
