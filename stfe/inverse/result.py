"""The result of a fit: estimates with standard errors, their display, and their file format."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import scipy
import torch
from numpy.typing import NDArray

from ..files import storage
from ..files.record_entry import RecordEntry
from ..loading import decode_solution
from ..pde.formatting import format_html_table
from ..solution import Solution
from ..tabulated.samples import MaskedSamples
from ..util.arrays import Array
from ..util.devices import choose_device
from ..util.exceptions import FileMismatchError
from .iterate import Iterate
from .unknowns import Unknowns

MIN_KNOT_EFFECT = 3.0  # in standard deviations of the noise, if a knot changes by the scale of its function
SPLINE_STENCIL = np.array([1, 4, 1]) / 6  # the values of a cubic B-spline: a change of a function with local support


@dataclass(frozen=True, repr=False)
class Fitted:
    """The result of `fit`.

    Attributes:
        constants: The estimate of each unknown constant, by name. NaN for a non-identifiable constant.
        standard_errors: The standard error of each estimate, by name: a number for a constant, and an array of the
            shape of its values for a function. It is infinite where the estimate is NaN. The errors assume independent
            noise of equal variance within each field. They include the worst-case effect of the solver's error and of
            any systematic residual, the effect of the noise of a first frame, and the bias of smoothing.
        confounded: Groups of non-identifiable unknowns, which can change together without changing the residuals:
            `("a", "b")` if only `a*b` affects the solution. An unknown in a group of one has no effect at all.
        noise: The estimated standard deviation of the samples about the solution. If the problem has several fields, it
            is a dict with that of each observed field, by name.
        solution: The solution at the estimates. For a non-identifiable group, it uses one of the equivalent choices.
            With `initial=None` or a noisy first frame, `solution.problem.initial` is the estimated initial condition.
        seconds: The wall-clock time of the fit.
        functions: The estimate of each unknown function on its knots, by name. Its `values` are NaN at the knots that
            the data do not reach. In a `Problem`, it has the smooth continuation there that `solution` uses.
    """

    constants: dict[str, float]
    standard_errors: dict[str, Any]
    confounded: list[tuple[str, ...]]
    noise: float | dict[str, float]
    solution: Solution
    seconds: float
    functions: dict[str, MaskedSamples] = field(default_factory=dict)

    @classmethod
    def from_iterate(cls, iterate: Iterate, unknowns: Unknowns, seconds: float) -> Fitted:
        """Return the estimates of `unknowns` at `iterate`."""
        problem, errors = iterate.solution.problem, iterate.compute_standard_errors()
        groups = [tuple(unknowns.names[i] for i in group) for group in iterate.linearization.non_identifiable_groups]
        standard_errors: dict[str, Any] = {}
        for name, indices in unknowns.slices.items():
            if any(name in group for group in groups):
                errors[indices] = math.inf
            if grid := unknowns.grids.get(name):
                knot_errors = np.where(_find_determined_knots(iterate, unknowns, name), errors[indices], math.inf)
                factors = problem.functions[name].values if grid.is_logarithmic else 1
                standard_errors[name] = factors * grid.expand_to_knots(knot_errors)
            else:
                standard_errors[name] = errors[indices].item()
        noises = dict(zip(iterate.evaluation.observations.values, iterate.noises.tolist(), strict=True))
        noise = noises if len(problem.field_names) > 1 else noises[problem.field_names[0]]
        return cls._from_standard_errors(standard_errors, groups, noise, iterate.solution, seconds)

    @classmethod
    def _from_standard_errors(
        cls,
        standard_errors: dict[str, Any],
        confounded: list[tuple[str, ...]],
        noise: float | dict[str, float],
        solution: Solution,
        seconds: float,
    ) -> Fitted:
        """Take the estimates from `solution.problem`, and mask those whose standard error is infinite."""
        problem, constants, functions = solution.problem, {}, {}
        for name, errors in standard_errors.items():
            if name in problem.functions:
                functions[name] = MaskedSamples(problem.functions[name], np.isinf(errors))
            else:
                constants[name] = math.nan if math.isinf(errors) else problem.constants[name]
        return cls(constants, standard_errors, confounded, noise, solution, seconds, functions)

    def save(self, path: storage.PathLike) -> None:
        """Write the fit atomically to the file `path`, for `Fitted.load`. `stfe.load` reads its solution alone."""
        record = {
            "standard_errors": [[name, np.ravel(errors).tolist()] for name, errors in self.standard_errors.items()],
            "confounded": self.confounded,
            "noise": self.noise,
            "seconds": self.seconds,
        }
        storage.write_record(path, "solution", self.solution.encode() | {"fit": record})

    @classmethod
    def load(cls, path: storage.PathLike, device: str | torch.device = "auto") -> Fitted:
        """Read a file that `save` wrote.

        Args:
            path: The path of the file.
            device: As for `stfe.load`.

        Raises:
            ValueError: If the file is damaged, has a newer format, or contains no fit.
            OSError: If the file cannot be read.
        """
        target_device = choose_device(device)

        def decode_fit(record: dict[str, Any]) -> Fitted:
            if "fit" not in record:
                raise FileMismatchError(f"{path} contains a solution without a fit. Read it with stfe.load.")
            solution, entry = decode_solution(record, target_device), RecordEntry(record["fit"], "record.fit")
            standard_errors: dict[str, Any] = {}
            for name, items in (pair.as_list(2) for pair in entry["standard_errors"].as_list()):
                errors = np.array([item.as_magnitude() for item in items.as_list()], float)
                function = solution.problem.functions.get(name.as_type(str))
                standard_errors[name.value] = errors.reshape(function.values.shape) if function else errors.item()
            groups = [tuple(name.as_type(str) for name in group.as_list()) for group in entry["confounded"].as_list()]
            noise = entry["noise"]
            for item in [noise[name] for name in noise.value] if isinstance(noise.value, dict) else [noise]:
                item.as_magnitude()
            seconds = entry["seconds"].as_number(0)
            return cls._from_standard_errors(standard_errors, groups, noise.value, solution, seconds)

        return storage.read_record(path, "solution", decode_fit, target_device)

    def describe_estimates(self) -> str:
        """Return one phrase for each unknown, as in "d = 0.1 ± 0.002; k has no effect on the samples"."""
        return "; ".join(
            f"{name} = {description}" if "±" in description else f"{name} {description}"
            for name, description in self._describe_unknowns().items()
        )

    def _describe_unknowns(self) -> dict[str, str]:
        """Return for each unknown its estimate and standard error, or the reason why it is non-identifiable."""
        descriptions = {
            name: f"{value:.7g} ± {self.standard_errors[name]:.2g}" for name, value in self.constants.items()
        }
        for name, function in self.functions.items():
            is_known = np.isfinite(function.values)
            values, errors = function.values[is_known], self.standard_errors[name][is_known]
            descriptions[name] = "is not determined at any knot"
            if is_known.any():
                descriptions[name] = (
                    f"{values.min():.4g} to {values.max():.4g} ± at most {errors.max():.2g}, "
                    f"on {len(values)} of {is_known.size} knots"
                )
        for group in self.confounded:
            for name in group:
                others = " and ".join(other for other in group if other != name)
                descriptions[name] = f"cannot be told apart from {others}" if others else "has no effect on the samples"
        return descriptions

    def _describe_noise(self) -> str:
        if isinstance(self.noise, dict):
            return ", ".join(f"{noise:.2g} in {name}" for name, noise in self.noise.items())
        return f"{self.noise:.2g}"

    def __repr__(self) -> str:
        return f"<Fit: {self.describe_estimates()}. Noise: {self._describe_noise()}>"

    def _repr_html_(self) -> str:
        rows = {
            f"{'function' if name in self.functions else 'constant'} {name}": description
            for name, description in self._describe_unknowns().items()
        }
        return format_html_table("Fit, with standard errors", rows | {"noise": self._describe_noise()})


def _find_determined_knots(iterate: Iterate, unknowns: Unknowns, name: str) -> NDArray[np.bool_]:
    """Return whether the solution reaches each knot of a function, and the observations depend on it there."""
    grid = unknowns.grids[name]
    effects: Array = iterate.linearization.jacobian[:, unknowns.slices[name]].reshape(-1, *grid.shape)
    for axis, coordinate in enumerate(grid.nodes, 1):
        mode = "wrap" if coordinate in grid.periods else "constant"
        effects = scipy.ndimage.convolve1d(effects, SPLINE_STENCIL, axis, mode=mode)
    has_effect = np.linalg.norm(effects, axis=0).ravel() > MIN_KNOT_EFFECT * iterate.noises[0]
    return has_effect & grid.find_reached_knots(iterate.solution, iterate.evaluation.observations.t_end)
