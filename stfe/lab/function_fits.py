"""The fits of notebook 22: unknown functions, and image sequences whose first frame is the initial condition."""

import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from matplotlib.figure import Figure

from ..inverse.api import fit
from ..pde.problem import Problem
from ..recipes import Precise
from ..spectral.field import Exact
from ..spectral.reference_solver import reference
from ..tabulated.samples import Samples
from ..util.arrays import Array, compute_rms
from ..util.devices import choose_device, describe_hardware
from ..visualization.style import choose_field_colours, create_panels
from .bench import Lab, Result
from .parameter_estimation import NORMAL_95_PERCENT_HALF_WIDTH
from .store import Entry
from .table import Table

SAMPLE_COUNT = 2000  # of a 1D case, at random points and times
RELATIVE_NOISE = 0.01  # of these samples, relative to their rms
FRAME_COUNT, PIXEL_COUNT = 6, 64  # of a 2D case; the pixels are along each axis
FRAME_NOISE = 0.02
REFERENCE_TOLS = (1e-6, 1e-5)  # in 1D and 2D
COVERAGE_DRAW_COUNT = 20


@dataclass(frozen=True, eq=False)
class FunctionFitCase:
    """An inverse problem whose answer is known. All constants and functions of `problem` are unknown.

    Attributes:
        label: Its description in tables.
        true_problem: The problem that generates the observations. It has formulas, not tabulated functions.
        problem: The problem that is passed to `stfe.fit`.
        true_formulas: The true value of each function, as a formula in x.
        is_potential: Whether the function is determined only up to an additive constant.
    """

    label: str
    true_problem: Problem
    problem: Problem
    true_formulas: dict[str, str] = field(default_factory=dict)
    is_potential: bool = False

    @cached_property
    def exact_samples(self) -> Any:
        """The reference solution without noise: a table in 1D, and an image sequence in 2D."""
        truth = reference(self.true_problem, REFERENCE_TOLS[self.problem.dim - 1])
        if self.problem.dim == 1:
            x, t = np.random.default_rng(0).uniform(0, 1, (2, SAMPLE_COUNT))
            return {"x": x, "t": t, "u": truth(x=x, t=t)}
        pixels = np.linspace(0, 1, PIXEL_COUNT)
        return truth.to_xarray(t=np.linspace(0, 1, FRAME_COUNT), x=pixels, y=pixels)

    def generate_samples(self, noise_index: int = 0) -> Any:
        """Return `exact_samples` with the realisation of Gaussian noise that `noise_index` selects."""
        exact, generator = self.exact_samples, np.random.default_rng(1 + noise_index)
        if self.problem.dim == 1:
            return exact | {"u": generator.normal(exact["u"], RELATIVE_NOISE * compute_rms(exact["u"]))}
        return exact + generator.normal(0, FRAME_NOISE, exact.shape)

    def evaluate_truth(self, name: str, arguments: Array | None = None) -> Array:
        """Return the true value of a constant, or of a function at `arguments`, which default to its knots."""
        if name in self.problem.constants:
            return np.array([self.true_problem.constants[name]])
        (knots,) = self.problem.functions[name].coordinates.values()
        line = Problem("0", {"x": knots[[0, -1]].tolist()}, "neumann", 0, 1)
        return np.asarray(Exact(line, self.true_formulas[name])(x=knots if arguments is None else arguments, t=0))


@dataclass
class FunctionFitRecord(Entry):
    """One fit. `estimates` and `errors` have a list for each unknown, with one entry for a constant or for each knot.

    Attributes:
        estimates: At a knot that the data do not reach, this is the continuation that the solution uses.
        errors: The standard errors; infinite at such a knot.
        seconds: The CPU time.
    """

    KIND = "fits"

    settings: dict[str, Any]
    estimates: dict[str, list[float]]
    errors: dict[str, list[float]]
    seconds: float
    hardware: str

    def encode(self) -> dict[str, Any]:
        """Return the stored record."""
        return {
            "settings": self.settings,
            "estimates": self.estimates,
            "errors": self.errors,
            "seconds": self.seconds,
            "hardware": self.hardware,
        }

    @classmethod
    def decode(cls, record: dict[str, Any]) -> Self:
        """Return the fit in a stored record."""
        return cls(record["settings"], record["estimates"], record["errors"], record["seconds"], record["hardware"])


@dataclass
class FunctionFitStudy:
    """Loads or computes fits through `lab`. `seed` is the random seed of `stfe.fit`."""

    lab: Lab
    seed: int = 0

    def get_fit(self, case: FunctionFitCase, noise_index: int = 0) -> FunctionFitRecord:
        """Load or compute the fit to one realisation of the noise."""
        problem = case.problem
        settings = {"truth": case.true_problem.to_dict(), "problem": problem.to_dict(), "draw": noise_index}
        settings |= {"seed": self.seed, "version": Precise.VERSION}

        def compute_fit(_: Path) -> FunctionFitRecord:
            samples, start_time = case.generate_samples(noise_index), time.process_time()
            fitted = fit(
                problem, samples, [*problem.constants, *problem.functions], seed=self.seed, device=self.lab.device
            )
            estimates = {name: [value] for name, value in fitted.constants.items()}
            estimates |= {name: function.unmasked.values.tolist() for name, function in fitted.functions.items()}
            errors = {name: np.ravel(values).tolist() for name, values in fitted.standard_errors.items()}
            hardware = describe_hardware(choose_device(self.lab.device))
            return FunctionFitRecord(settings, estimates, errors, time.process_time() - start_time, hardware)

        is_first_1d_fit = problem.dim == 1 and not noise_index
        in_profile = self.lab.profile == "full" or (is_first_1d_fit and self.lab.profile == "standard")
        record, _ = self.lab.get_entry("fits", settings, FunctionFitRecord.load, compute_fit, in_profile)
        return record

    def compute_deviations(self, case: FunctionFitCase, name: str, noise_index: int) -> tuple[Array, Array]:
        """Return the errors of an unknown, and its standard errors, where the data determine it.

        Both are relative to its largest true magnitude there. The errors of a potential have the mean 0.
        """
        record = self.get_fit(case, noise_index)
        is_determined = np.isfinite(record.errors[name])
        truth = case.evaluate_truth(name)[is_determined]
        deviations = np.array(record.estimates[name])[is_determined] - truth
        deviations -= deviations.mean() if case.is_potential else 0
        return deviations / np.abs(truth).max(), np.array(record.errors[name])[is_determined] / np.abs(truth).max()

    def tabulate_accuracy(self, draw_counts: dict[FunctionFitCase, int]) -> Table:
        """Tabulate for each case, over its number of realisations, the errors, the coverage and the run time."""
        rows = []
        for case, draw_count in draw_counts.items():
            records = [self.get_fit(case, index) for index in range(draw_count)]
            max_errors, z_scores = [], []
            for index, record in enumerate(records):
                pairs = [self.compute_deviations(case, name, index) for name in record.estimates]
                deviations, standard_errors = map(np.concatenate, zip(*pairs, strict=True))
                max_errors.append(np.abs(deviations).max())
                z_scores += list(deviations / standard_errors)
            covered_count = (np.abs(z_scores) <= NORMAL_95_PERCENT_HALF_WIDTH).sum()
            seconds = [record.seconds for record in records]
            rows.append(
                (
                    case.label,
                    str(draw_count),
                    f"{np.median(max_errors):.1%}",
                    f"{max(max_errors):.1%}",
                    f"{covered_count} of {len(z_scores)} ({covered_count / len(z_scores):.0%})",
                    f"{compute_rms(np.array(z_scores)):.2f}",
                    f"{np.median(seconds):.0f}",
                    f"{max(seconds):.0f}",
                )
            )
        header = ["Case", "Fits", "Largest error, median", "worst", "Within the 95% band", "Rms z-score"]
        return Table([*header, "CPU seconds, median", "worst"], rows)

    def tabulate_constants(self, case: FunctionFitCase) -> Table:
        """Tabulate the constants from the first realisation of the noise."""
        record, rows = self.get_fit(case), []
        for name, guess in case.problem.constants.items():
            (estimate,), (error,), truth = (
                record.estimates[name],
                record.errors[name],
                case.true_problem.constants[name],
            )
            rows.append(
                (name, f"{guess:g}", f"{truth:g}", f"{estimate:.5g} ± {error:.2g}", f"{estimate / truth - 1:+.2%}")
            )
        return Table(["Constant", "Initial guess", "True value", "Estimate", "Relative error"], rows)

    def plot_function(self, case: FunctionFitCase) -> Figure:
        """Plot the function from the first realisation of the noise, and its error with the 95% band."""
        ((name, guess),) = case.problem.functions.items()
        ((argument, knots),) = guess.coordinates.items()
        errors = np.array(self.get_fit(case).errors[name])
        is_determined = np.isfinite(errors)
        deviations, standard_errors = self.compute_deviations(case, name, 0)
        truth = case.evaluate_truth(name)[is_determined]
        figure, ((left, right),) = create_panels(1, 2, (4.4, 3))
        arguments = np.linspace(knots[0], knots[-1], 200)
        left.plot(arguments, case.evaluate_truth(name, arguments), color="0.4", label="true")
        left.plot(knots, guess.values, ":", color="0.4", label="initial guess")
        left.plot(knots[is_determined], truth + deviations * np.abs(truth).max(), "o", label="estimate")
        for index, knot in enumerate(knots[~is_determined]):
            left.axvline(knot, color="C3", linestyle="--", linewidth=0.8, label=None if index else "not reached")
        left.set(xlabel=argument, ylabel=f"{name}({argument})")
        left.legend()
        half_widths = 100 * NORMAL_95_PERCENT_HALF_WIDTH * standard_errors
        right.axhline(0, color="0.4")
        right.errorbar(knots[is_determined], 100 * deviations, half_widths, fmt="o", capsize=3)
        right.set(xlabel=argument, ylabel="error, in % of the maximum", xlim=left.get_xlim())
        return figure

    def solve_with_function(self, case: FunctionFitCase) -> Result:
        """Solve with the function from the first realisation, and pair it with the reference for the true formula."""
        ((name, guess),) = case.problem.functions.items()
        function = Samples(self.get_fit(case).estimates[name], interpolant="unlimited", **guess.coordinates)
        solution, loaded = self.lab.get_solution(case.problem.at(**{name: function}), Precise(), 1e-2, self.seed)
        return Result(solution, self.lab.get_reference(case.true_problem), loaded)


def plot_frames(frames: Any) -> Figure:
    """Plot each frame of an image sequence."""
    figure, (axes,) = create_panels(1, len(frames["t"]), (1.7, 1.9))
    colours = choose_field_colours(frames.values)
    for ax, frame in zip(axes, frames, strict=True):
        image = ax.pcolormesh(frame["x"], frame["y"], frame.transpose("y", "x"), **colours)
        ax.set(title=f"t = {float(frame['t']):g}", xlabel="x", ylabel="y", aspect="equal")
        ax.label_outer()
    figure.colorbar(image, ax=axes, label="u", shrink=0.7)
    return figure


def _build_case(
    label: str, true_problem: Problem, rhs: str, name: str, guess: Samples, formula: str
) -> FunctionFitCase:
    initial = true_problem.initial if true_problem.dim == 1 else None
    problem = replace(true_problem, rhs=rhs, initial=initial, functions={name: guess})
    return FunctionFitCase(label, true_problem, problem, {name: formula}, is_potential=f"d_du({name}(u))" in rhs)


_LINE, _SQUARE = {"x": (0, 1)}, {"x": (0, 1), "y": (0, 1)}
_PATTERN = "0.5*cos(2*pi*x)*cos(pi*y) + 0.3*cos(pi*x)*cos(3*pi*y) + 0.1*cos(3*pi*x)"
_ZERO_FUNCTION = Samples(np.zeros(12), u=np.linspace(-1.1, 1.1, 12))
_ANISOTROPIC = Problem(
    "dx*d2_dx2(u) + dy*d2_dy2(u) + a*u - b*u**3",
    _SQUARE,
    "neumann",
    _PATTERN,
    1,
    {"dx": 0.002, "dy": 0.004, "a": 3, "b": 3},
)

REACTION = _build_case(
    "f(u) on 12 knots, 1D",
    Problem("0.01*laplace(u) + 3*(u - u**3)", _LINE, "neumann", "0.6*cos(2*pi*x) + 0.3*cos(3*pi*x)", 1),
    "0.01*laplace(u) + f(u)",
    "f",
    _ZERO_FUNCTION,
    "3*(x - x**3)",
)
DIFFUSIVITY = _build_case(
    "k(x) on 16 knots, 1D",
    Problem(
        "d_dx(0.05*(1 + sin(2*pi*x)/2)*d_dx(u))",
        _LINE,
        {"x-": {"value": 0}, "x+": {"value": 1}},
        "x + sin(3*pi*x)/2",
        1,
    ),
    "d_dx(k(x)*d_dx(u))",
    "k",
    Samples(np.full(16, 0.03), x=np.linspace(0, 1, 16)),
    "0.05*(1 + sin(2*pi*x)/2)",
)
CONSTANTS = FunctionFitCase(
    "Four constants, 2D frames", _ANISOTROPIC, replace(_ANISOTROPIC.at(dx=0.003, dy=0.003, a=2, b=2), initial=None)
)
POTENTIAL = _build_case(
    "W(u) on 12 knots, 2D frames",
    Problem("0.002*laplace(u) + 3*(u - u**3)", _SQUARE, "neumann", _PATTERN, 1),
    "0.002*laplace(u) - d_du(W(u))",
    "W",
    _ZERO_FUNCTION,
    "0.75*(1 - x**2)**2",
)
CASES = {"reaction": REACTION, "diffusivity": DIFFUSIVITY, "constants": CONSTANTS, "potential": POTENTIAL}
DRAW_COUNTS = {REACTION: COVERAGE_DRAW_COUNT, DIFFUSIVITY: COVERAGE_DRAW_COUNT, CONSTANTS: 3, POTENTIAL: 1}
