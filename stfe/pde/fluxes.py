"""The fluxes of a layered medium, in which a coefficient under a derivative jumps across a plane.

The pointwise equation omits the Dirac delta of such a derivative. It is replaced by the condition that its coefficient
is zero: the flux is continuous.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..symbolic.expression import ONE, ZERO, Expression, differentiate
from ..symbolic.total_derivatives import FluxTerm, has_aligned_jump
from ..symbolic.variables import AXES, UnknownVariable, select_unknown_variables


@dataclass(frozen=True)
class Flux:
    """A quantity that is continuous along `axis`, although its coefficients are not.

    Attributes:
        field: The field in whose equation the flux is differentiated.
        axis: The index of the axis.
        unknown: The field whose derivative along `axis` jumps. It is `field`, except in a wave equation.
        formula: The flux, in the coordinates, t, the fields and their first derivatives.
    """

    field: int
    axis: int
    unknown: int
    formula: Expression

    @property
    def first_derivative(self) -> UnknownVariable:
        """The derivative that jumps."""
        return UnknownVariable(self.unknown, AXES[self.axis])

    @property
    def second_derivative(self) -> UnknownVariable:
        """The derivative of `first_derivative` along the axis."""
        return self.first_derivative.differentiate(AXES[self.axis])

    @property
    def conductivity(self) -> Expression:
        """The coefficient of `first_derivative` in the flux."""
        return differentiate(self.formula, self.first_derivative.name)


def collect_fluxes(
    rates: Sequence[Expression], terms: Sequence[FluxTerm], mean_symbols: Sequence[str], labels: Sequence[str]
) -> tuple[Flux, ...]:
    """Return one flux for each equation and axis with a jump under a derivative.

    It is the sum of the arguments of all derivatives along that axis, each weighted by its factor in the equation
    relative to that of the first one with a jump. A common factor, such as a reciprocal heat capacity, thus cancels.

    Args:
        rates: The right-hand sides, parsed with the symbol of each of `terms` added to its derivative.
        terms: The `Scope.flux_terms` of that parse.
        mean_symbols: The variables that stand for means.
        labels: The name of each right-hand side in error messages.

    Raises:
        ValueError: If the continuity of a flux does not determine the jump of one derivative.
    """
    fluxes = []
    for field, (rate, label) in enumerate(zip(rates, labels, strict=True)):
        for axis, name in enumerate(AXES):
            factors = {term: differentiate(rate, term.symbol) for term in terms if term.axis == name}
            factors = {term: factor for term, factor in factors.items() if factor is not ZERO}
            first = next((term for term in factors if has_aligned_jump(term.argument, name)), None)
            if first is None:
                continue
            formula = ZERO
            for term, factor in factors.items():
                formula += term.argument * (ONE if factor is factors[first] else factor / factors[first])
            variables = select_unknown_variables(first.argument.variables)
            unknowns = [variable.unknown for variable in variables if variable.axes == name]
            flux = Flux(field, axis, field if field in unknowns else unknowns[0], formula)
            _require_supported_flux(flux, rates, terms, mean_symbols, label)
            fluxes.append(flux)
    return tuple(fluxes)


def _require_supported_flux(
    flux: Flux, rates: Sequence[Expression], terms: Sequence[FluxTerm], mean_symbols: Sequence[str], label: str
) -> None:
    """Raise ValueError unless `flux` has no mean, enters its equation linearly, and affects no other equation."""
    prefix = f"{label} has a jump under a derivative along {AXES[flux.axis]}"
    term_symbols = {term.symbol for term in terms}
    factors = (differentiate(rates[flux.field], term.symbol) for term in terms)
    is_nonlinear = any(term_symbols & factor.variables for factor in factors)
    if is_nonlinear or flux.formula.variables.intersection(mean_symbols):
        raise ValueError(
            f"{prefix}. That derivative must enter the equation linearly, and contain no mean, as in "
            "d_dx(k*d_dx(u))/c + f. Otherwise smooth the jump, for example with tanh."
        )
    if sum(flux.second_derivative.name in rate.variables for rate in rates) > 1:
        raise ValueError(
            f"{prefix}, and another equation has the second derivative of the same field. That is not supported. "
            "Smooth the jump, for example with tanh."
        )
