"""The spatial operator of a system of equations, in mixed form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from ..symbolic.expression import Expression
from ..symbolic.jets import JetLayout
from ..symbolic.parser import Scope, parse_formula
from ..symbolic.total_derivatives import FluxTerm, MixedForm, has_aligned_jump
from ..symbolic.variables import (
    MAX_DERIVATIVE_ORDER,
    UnknownVariable,
    get_mean_symbol,
    select_unknown_variables,
)
from .fluxes import Flux, collect_fluxes

MAX_AUXILIARY_COUNT = 8
MAX_MEAN_COUNT = 8
RHS_VARIABLES = ("t", "fields", "derivatives", "means")


@dataclass(frozen=True, eq=False)
class Operator:
    """The right-hand sides of ∂u_i/∂t = f_i for each field, and of u_j = g_j for each auxiliary unknown.

    The *unknowns* are the fields, followed by the auxiliary unknowns. Only an equation of the fourth order has the
    latter: each replaces an expression of second order under a further derivative, as the chemical potential does in
    the Cahn–Hilliard equation. `stfe.symbolic.variables` defines the variable names.

    Attributes:
        dim: The number of spatial dimensions.
        rates: f_i for each field.
        auxiliaries: g_j for each auxiliary unknown. They depend on no auxiliary unknown.
        means: The arguments of `mean(...)`. The mean of entry i over the domain is the variable `get_mean_symbol(i)`.
        fluxes: The fluxes with a coefficient that jumps. Their continuity completes the pointwise equations.
    """

    dim: int
    rates: tuple[Expression, ...]
    auxiliaries: tuple[Expression, ...] = ()
    means: tuple[Expression, ...] = ()
    fluxes: tuple[Flux, ...] = ()

    @classmethod
    def parse(cls, formulas: Mapping[str, str], scope: Scope) -> Operator:
        """Parse the right-hand side of each field. The keys of `formulas` are their labels in error messages.

        Raises:
            ValueError: If a formula is invalid, or the operator exceeds a size limit.
        """

        def parse_in_form(mixed_form: MixedForm | None, flux_terms: list[FluxTerm] | None = None) -> Operator:
            form_scope = replace(scope, means=[], mixed_form=mixed_form, flux_terms=flux_terms)
            rates = tuple(parse_formula(text, label, form_scope, RHS_VARIABLES) for label, text in formulas.items())
            auxiliaries = tuple(mixed_form.auxiliaries) if mixed_form else ()
            return cls(len(scope.axes), rates, auxiliaries, tuple(form_scope.means))

        mixed_form = MixedForm(len(formulas))
        operator = parse_in_form(mixed_form)
        if operator.auxiliaries and max(map(mixed_form.get_order, operator.variables)) < MAX_DERIVATIVE_ORDER:
            operator = parse_in_form(None)  # a third derivative trains better than its mixed form
        if len(operator.auxiliaries) > MAX_AUXILIARY_COUNT:
            raise ValueError(
                f"rhs differentiates {len(operator.auxiliaries)} different expressions of second order; the limit is "
                f"{MAX_AUXILIARY_COUNT}. Collect them under one derivative, as in laplace(a + b)."
            )
        if len(operator.means) > MAX_MEAN_COUNT:
            raise ValueError(
                f"rhs has {len(operator.means)} different means; the limit is {MAX_MEAN_COUNT}. "
                "Collect them, as in mean(a + b)."
            )

        terms: list[FluxTerm] = []
        marked = parse_in_form(MixedForm(len(formulas)), terms)
        if not any(has_aligned_jump(term.argument, term.axis) for term in terms):
            return operator
        if any(map(operator.is_high_order, range(operator.field_count))):
            raise ValueError(
                "rhs has a jump under a derivative, which is not supported with a third or fourth derivative. "
                "Smooth the jump, for example with tanh."
            )
        return replace(operator, fluxes=collect_fluxes(marked.rates, terms, marked.mean_symbols, list(formulas)))

    @property
    def field_count(self) -> int:
        """The number of fields."""
        return len(self.rates)

    @property
    def unknown_count(self) -> int:
        """The number of fields and auxiliary unknowns."""
        return len(self.formulas)

    @cached_property
    def formulas(self) -> tuple[Expression, ...]:
        """The right-hand side of the equation of each unknown."""
        return *self.rates, *self.auxiliaries

    @cached_property
    def formulas_and_means(self) -> tuple[Expression, ...]:
        """`formulas`, followed by the argument of each mean."""
        return *self.formulas, *self.means

    @cached_property
    def mean_symbols(self) -> tuple[str, ...]:
        """The name of the variable of each mean."""
        return tuple(map(get_mean_symbol, range(len(self.means))))

    @cached_property
    def variables(self) -> list[UnknownVariable]:
        """The unknowns and their derivatives that occur in a formula, a mean or a flux."""
        formulas = *self.formulas_and_means, *(flux.formula for flux in self.fluxes)
        return select_unknown_variables(name for formula in formulas for name in formula.variables)

    @cached_property
    def layout(self) -> JetLayout:
        """The smallest jet layout with which the residuals can be evaluated."""
        required = JetLayout.from_expressions(self.formulas_and_means, self.dim)
        return replace(required, second_derivative_count=max(1, required.second_derivative_count))

    @property
    def is_scalar(self) -> bool:
        """Whether there is one local equation with at most unmixed second derivatives: it has a maximum principle."""
        return self.unknown_count == 1 and not self.means and not self.layout.extra_derivatives

    def is_high_order(self, field: int) -> bool:
        """Return whether the equation of `field` is of the third or the fourth order."""
        variables = select_unknown_variables(self.rates[field].variables)
        return any(variable.unknown >= self.field_count or len(variable.axes) > 2 for variable in variables)

    def compute_residual(self, unknown: int, variables: Mapping[str, Tensor]) -> Tensor:
        """Return the left-hand side minus the right-hand side of the equation of `unknown`."""
        left_side = UnknownVariable(unknown, "t" if unknown < self.field_count else "")
        return variables[left_side.name] - self.formulas[unknown](variables)

    def with_formulas(self, formulas: Sequence[Expression]) -> Operator:
        """Return an operator with `formulas` in place of `formulas_and_means`."""
        field_count, unknown_count = self.field_count, self.unknown_count
        return Operator(
            self.dim,
            tuple(formulas[:field_count]),
            tuple(formulas[field_count:unknown_count]),
            tuple(formulas[unknown_count:]),
            self.fluxes,
        )
