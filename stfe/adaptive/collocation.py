"""The weighted residuals of one window on collocation points, and importance samples of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from ..analysis.residual_weights import compute_growth_weights, compute_stiffness_weights
from ..pde.domain import BoundaryCondition
from ..pde.operator import Operator
from ..pde.problem import Problem
from ..pde.residuals import compute_boundary_residual, name_variables
from ..pinn.network import Network
from ..pinn.window import Window
from ..symbolic.jets import JetLayout
from .means import MeanQuadrature

BOUNDARY_POINT_COUNT_1D = 48  # in a training sample, on a face that extends in time alone
INTERIOR_PER_BOUNDARY_POINT = 12  # on each face, in higher dimensions
INTERIOR_PER_INITIAL_POINT = 4


@dataclass(frozen=True)
class EquationTerm:
    """The loss term of the equation of one unknown."""

    unknown: int


@dataclass(frozen=True)
class InitialTerm:
    """The penalty on the initial condition of one field."""

    unknown: int


type TermKind = EquationTerm | InitialTerm | BoundaryCondition


@dataclass(frozen=True)
class ResidualEvaluation:
    """The residuals of a `CollocationBatch` for one parameter vector.

    Attributes:
        u: The jets of the solution [channels, unknowns, points].
        variables: The variables of the operator at the interior points, by name.
        defects: The unweighted residuals [points].
        weights: The weights of the batch, times the stiffness and growth weights at interior points [points].
    """

    u: Tensor
    variables: dict[str, Tensor]
    defects: Tensor
    weights: Tensor

    @property
    def residual(self) -> Tensor:
        """The weighted residuals [points]."""
        return self.defects * self.weights


@dataclass(eq=False)
class CollocationBatch:
    """The collocation points of one window, as a least-squares problem with one residual entry for each point.

    Attributes:
        problem: The problem to solve.
        operator: Its regularized operator.
        window: Supplies the architecture and the ansatz. The methods take the parameters as an argument.
        kinds: The loss terms. Their points are stored consecutively, with the interior points first: those
            of the `EquationTerm` of each unknown.
        counts: The number of points of each term.
        x: The spatial coordinates, followed by the parameter values of a parametric problem [points, columns].
        t: The times [points].
        input_jets: The result of `Model.compute_input_jets` at the points.
        weights: The factors of the residual entries [points].
        field_units: As in `Scales`.
        mean_quadrature: Computes the means, if the operator has any.
        amplification: The factor by which later dynamics amplify the error of this window.
    """

    problem: Problem
    operator: Operator
    window: Window
    kinds: tuple[TermKind, ...]
    counts: tuple[int, ...]
    x: Tensor
    t: Tensor
    input_jets: Tensor
    weights: Tensor
    field_units: tuple[float, ...]
    mean_quadrature: MeanQuadrature | None = None
    amplification: float = 1.0
    _jacobian: Tensor | None = field(default=None, init=False)

    @property
    def interior_count(self) -> int:
        """The number of points of all equation terms."""
        return sum(self.counts[: self.operator.unknown_count])

    def compute_defects(self, u: Tensor, means: Tensor | None = None) -> Tensor:
        """Return the unweighted residuals [points] of the jets `u`, with the `means` [means, points] of u."""
        defects = []
        for kind, rows in iterate_groups(self.kinds, self.counts):
            match kind:
                case EquationTerm(unknown):
                    residual = self.operator.compute_residual(unknown, self._name_variables(rows, u, means))
                    defects.append(self.window.scale_to_pressure(residual, u[0, unknown, rows]))
                case InitialTerm(unknown):
                    defects.append(self.window.compute_mismatch(u[0, unknown, rows], self.input_jets[0, unknown, rows]))
                case BoundaryCondition():
                    defects.append(
                        compute_boundary_residual(self.problem, kind, self.x[rows], self.t[rows], u[..., rows])
                    )
        return torch.cat(defects)

    def _name_variables(self, rows: slice, u: Tensor, means: Tensor | None) -> dict[str, Tensor]:
        """Return the variables of the operator at the points `rows`, by name."""
        variables = name_variables(self.problem, self.x[rows], self.t[rows], u[..., rows])
        if means is None:
            return variables
        return variables | dict(zip(self.operator.mean_symbols, means[:, rows], strict=True))

    def evaluate(self, window: Window) -> ResidualEvaluation:
        """Return the residuals of `window`, with the stiffness and growth weights of its own solution."""
        u = window.evaluate_jet(self.x, self.t, self.input_jets, self.problem.equation.layout)
        means = self._compute_means(window.network, window.theta)
        interior = slice(self.interior_count)
        variables = self._name_variables(interior, u, means)
        weights = self.weights.clone()
        stiffness = compute_stiffness_weights(self.problem, self.operator, variables, window.length, self.field_units)
        growth_weights = compute_growth_weights(
            self.operator, variables, weights[interior] ** 2, self.amplification, self.field_units
        )
        for kind, rows in iterate_groups(self.kinds, self.counts):
            if isinstance(kind, EquationTerm):
                weights[rows] *= stiffness[kind.unknown, rows] * growth_weights[rows]
        if window.front_profile and window.front_profile.exponent < 1:
            # A residual jumps from 0 when a steep front passes its point, which would reject steps that advance it.
            weights[interior] *= variables["u"] > window.front_profile.floor
        return ResidualEvaluation(u, variables, self.compute_defects(u, means), weights)

    def draw_batch(
        self,
        window: Window,
        interior_count: int,
        evaluation: ResidualEvaluation,
        peak_residuals: Tensor,
        generator: torch.Generator,
    ) -> CollocationBatch:
        """Return a training sample for `window`, with the weights of `evaluation` held fixed.

        It draws `interior_count` interior points, and a proportional number for each other term. `subsample`
        describes the other arguments.
        """
        equation_point_count = interior_count // self.operator.unknown_count
        counts = []
        for kind in self.kinds:
            if isinstance(kind, EquationTerm):
                counts.append(equation_point_count)
            elif isinstance(kind, InitialTerm):
                counts.append(equation_point_count // INTERIOR_PER_INITIAL_POINT)
            elif get_dimension_index(self.problem) == 0:
                counts.append(BOUNDARY_POINT_COUNT_1D)
            else:
                counts.append(equation_point_count // INTERIOR_PER_BOUNDARY_POINT)
        candidates = replace(self, window=window, weights=evaluation.weights)
        return candidates.subsample(counts, evaluation, peak_residuals, generator, merge_duplicates=not self.x.is_cuda)

    def subsample(
        self,
        counts: Sequence[int],
        evaluation: ResidualEvaluation,
        peak_residuals: Tensor,
        generator: torch.Generator,
        merge_duplicates: bool = True,
    ) -> CollocationBatch:
        """Return an importance sample, reweighted so that its sum of squares is unbiased.

        Args:
            counts: The number of points to draw for each term.
            evaluation: An evaluation on this batch. Points at which its u has a high curvature are more probable.
            peak_residuals: The largest recent magnitude of each residual [points]. Large ones are more probable.
            generator: The source of random numbers.
            merge_duplicates: Whether a point that is drawn repeatedly is stored once, with a larger weight. That
                saves arithmetic, but makes the tensor shapes depend on the data.
        """
        curvature = compute_curvature(evaluation.u, self.window, self.problem.equation.layout) * evaluation.weights
        term_indices, term_weights = [], []
        for (_, rows), count in zip(iterate_groups(self.kinds, self.counts), counts, strict=True):
            peaks = peak_residuals[rows]
            importance = (
                1 + normalize_by_mean(peaks) + (normalize_by_mean(peaks**2) + normalize_by_mean(curvature[rows])) / 2
            )
            index, sampling_weights = sample_by_importance(importance, count, generator)
            weights = self.weights[rows][index] * sampling_weights
            if merge_duplicates:
                index, multiplicities = index.unique_consecutive(return_counts=True)
                weights = weights[multiplicities.cumsum(0) - 1] * multiplicities.to(weights).sqrt()
            term_indices.append(rows.start + index)
            term_weights.append(weights)
        selected = torch.cat(term_indices)
        return replace(
            self,
            counts=tuple(map(len, term_indices)),
            x=self.x[selected],
            t=self.t[selected],
            input_jets=self.input_jets[..., selected],
            weights=torch.cat(term_weights),
        )

    @cached_property
    def _network_inputs(self) -> Tensor:
        return self.window.assemble_inputs(self.x, self.t, self.input_jets, self.problem.equation.layout)

    @cached_property
    def _mean_interpolation_weights(self) -> Tensor:
        assert self.mean_quadrature
        return self.mean_quadrature.compute_interpolation_weights(self.t)

    def _compute_means(self, network: Network, theta: Tensor) -> Tensor | None:
        """Return the means [means, points] at the time of each point, or None if the operator has none."""
        if not self.mean_quadrature:
            return None
        return self.mean_quadrature.compute_means(network, theta) @ self._mean_interpolation_weights

    def _compute_output_residual(self, means: Tensor | None, output: Tensor) -> Tensor:
        """Return the weighted residuals [points] for the network's output jets."""
        u = self.window.apply_ansatz(output, self.t, self.input_jets, self.problem.equation.layout)
        return self.compute_defects(u, means) * self.weights

    @torch.inference_mode()  # the operations are small, so this saves about 10% of their cost
    def compute_residual(self, theta: Tensor) -> Tensor:
        """Return the weighted residuals [points] for the parameters `theta`."""
        output = self.window.network(theta, self._network_inputs, self.problem.equation.layout)
        return self._compute_output_residual(self._compute_means(self.window.network, theta), output)

    def linearize(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weighted residuals, and their Jacobian [parameters, points], which the next call overwrites."""
        if self._jacobian is None:
            self._jacobian = theta.new_empty(len(theta), len(self.weights))
        means = None
        if self.mean_quadrature:
            node_means, mean_gradients = self.mean_quadrature.linearize(self.window.network, theta)
            means = node_means @ self._mean_interpolation_weights
        batches = [(self._network_inputs, self.problem.equation.layout)]
        compute_residual = partial(self._compute_output_residual, means)
        residual, jacobian = self.window.network.differentiate(theta, batches, compute_residual, self._jacobian)
        if means is not None:
            sensitivities = self._compute_mean_sensitivities(theta, means)[:, None] * self._mean_interpolation_weights
            jacobian.addmm_(mean_gradients.flatten(0, 1).T, sensitivities.flatten(0, 1))
        return residual, jacobian

    def _compute_mean_sensitivities(self, theta: Tensor, means: Tensor) -> Tensor:
        """Return the derivative [means, points] of each weighted residual with respect to each of the `means`."""
        output = self.window.network(theta, self._network_inputs, self.problem.equation.layout)
        with torch.enable_grad():
            means = means.clone().requires_grad_()
            return torch.autograd.grad(self._compute_output_residual(means, output).sum(), means)[0]


def get_dimension_index(problem: Problem) -> int:
    """Return the index (0 to 2) into a table of sizes by dimension. A parameter range counts as a dimension."""
    return min(len(problem.geometry.variable_names), 3) - 1


def compute_curvature(u: Tensor, window: Window, layout: JetLayout) -> Tensor:
    """Return the absolute second derivatives of the jets `u`, summed over the axes and the fields [points]."""
    return sum_over_fields(u[layout.second_derivative_channels].abs().sum(0), window)


def sum_over_fields(values: Tensor, window: Window) -> Tensor:
    """Return the sum of the rows of `values` that belong to fields, each in proportion to its scale in `window`."""
    field_scales = window.scales[: window.field_count]
    return values.new_tensor([field_scales[0] / scale for scale in field_scales]) @ values[: len(field_scales)]


def compute_reference_scale(window: Window, field_units: Sequence[float]) -> float:
    """Return the largest scale of a field in `window`, in the units of u. Residual norms are relative to it."""
    return max(scale / unit for scale, unit in zip(window.scales, field_units, strict=False))


def iterate_groups(kinds: tuple[TermKind, ...], counts: tuple[int, ...]) -> Iterator[tuple[TermKind, slice]]:
    """Yield each loss term with the slice of its points."""
    offset = 0
    for kind, count in zip(kinds, counts, strict=True):
        yield kind, slice(offset, offset + count)
        offset += count


def sample_by_importance(importance: Tensor, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draw `count` indices by stratified sampling, with probabilities proportional to `importance`.

    Returns:
        The sorted indices, which may repeat, and the weights that keep a sum of squares unbiased.
    """
    probabilities = importance / importance.sum()
    quantiles = (torch.arange(count) + torch.rand(count, generator=generator, dtype=torch.float64)) / count
    cumulative = probabilities.cpu().cumsum(0)  # on CUDA, cumsum is not deterministic
    index = torch.searchsorted(cumulative, quantiles).clamp_(max=len(probabilities) - 1).to(probabilities.device)
    return index, (count * probabilities[index]).rsqrt()


def normalize_by_mean(values: Tensor) -> Tensor:
    """Return `values` divided by their mean. Non-finite entries count as 0."""
    values = values.nan_to_num(0, 0, 0)
    return values / (values.mean() + 1e-300)
