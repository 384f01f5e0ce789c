"""Parsing of formulas into expression graphs. The Python syntax tree is traversed, and never executed."""

import ast
import difflib
import math
import re
from collections.abc import Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import reduce
from numbers import Real
from unicodedata import normalize

from .expression import (
    DERIVATIVE_RULES,
    ONE,
    ZERO,
    Expression,
    TabulatedFunction,
    apply_operation,
    make_function_call,
    make_number,
    make_variable,
    substitute,
)
from .total_derivatives import (
    FluxTerm,
    MixedForm,
    differentiate_along_axis,
    differentiate_by_field,
    differentiate_in_time,
    is_flux,
)
from .variables import AXES, UnknownVariable, get_mean_symbol, is_derivative, select_unknown_variables

MAX_FORMULA_LENGTH = 4000
MAX_NESTING_DEPTH = 100
# The limit on all expanded derivatives of one formula. The solvers differentiate the formula twice more.
MAX_DERIVATIVE_NODE_COUNT = 5000
# The limit when a file is read. Formats 1 to 3 had none, but larger formulas could not be trained.
MAX_STORED_DERIVATIVE_NODE_COUNT = 100_000
derivative_node_limit = ContextVar("derivative_node_limit", default=MAX_DERIVATIVE_NODE_COUNT)

ARGUMENT_COUNTS = dict.fromkeys((*DERIVATIVE_RULES, "sign", "heaviside", "floor"), 1) | {
    "atan2": 2,
    "min": 2,
    "max": 2,
    "mod": 2,
    "where": 3,
}
FUNCTION_ALIASES = {"ln": "log", "minimum": "min", "maximum": "max"} | {
    "arc" + name[1:]: name for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")
}
DIFFERENTIAL_OPERATORS = ("laplace", "d_dx", "d_dy", "d_dz")
OTHER_OPERATORS = ("d2_dx2", "d2_dy2", "d2_dz2", "gradient_squared", "d_dt", "mean")
# The other functions and operators are recognized only in calls, so their names are available for constants.
RESERVED_NAMES = {"u", "t", "pi", *ARGUMENT_COUNTS, *FUNCTION_ALIASES, *DIFFERENTIAL_OPERATORS} - {
    "sech",
    "floor",
    "mod",
}
BINARY_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.Mod: "mod"}
# Each operator takes the precedence of its Python equivalent.
OPERATOR_ALIASES = {"^": "**", "&&": " and ", "&": " and ", "||": " or ", "|": " or "}
RANDOM_FUNCTIONS = ("random", "rand", "randn", "normal", "uniform", "noise")
# By a regular expression for the name of a function that does not exist.
UNKNOWN_FUNCTION_REMEDIES = {
    r"d2d[xyz]2|d_d([xyz])\1": "Write a second derivative as d2_dx2(u).",
    r"d[2-4]_?d[xyz].*|d_d[xyz]{2,4}": "Nest derivatives, as in d_dx(d_dy(u)) or d_dx(d2_dx2(u)).",
    "d2_?dt2|d_dtt": "Write a second order in time as two fields, as in rhs={'u': 'v', 'v': 'laplace(u)'}.",
    "biharmonic|bilaplace|bilaplacian": "Write laplace(laplace(u)).",
    "div|divergence|grad|gradient|dot": "Formulas have no vectors. Write d_dx(k*d_dx(u)) + d_dy(k*d_dy(u)).",
    "integral|integrate|average": "Write mean(u), which is the integral over the domain divided by its volume.",
}
TIME_DERIVATIVE_MESSAGE = (
    "it cannot contain a time derivative of a field. Each equation is u_t = rhs, so write that formula out instead of "
    "u_t. Write a second order in time as two fields, as in rhs={'u': 'v', 'v': 'laplace(u)'}."
)


@dataclass(frozen=True)
class Scope:
    """The names that a formula may use, and the tables to which parsing adds.

    Attributes:
        axes: The names of the spatial coordinates.
        constants: The expression that replaces each named constant.
        field_names: The names of the fields. Field i becomes the variable `UnknownVariable(i)`.
        definitions: The formula of each named subexpression.
        functions: The tabulated functions, by name.
        means: Receives the argument of each distinct `mean(...)`. Entry i becomes the variable `get_mean_symbol(i)`.
        mixed_form: If it is not None, it receives the auxiliary unknowns that replace second derivatives under a
            further derivative.
        flux_terms: If it is not None, it receives each derivative of a flux, to which its symbol is added.
    """

    axes: Sequence[str]
    constants: Mapping[str, Expression]
    field_names: Sequence[str] = ("u",)
    definitions: Mapping[str, str | float] = field(default_factory=dict)
    functions: Mapping[str, TabulatedFunction] = field(default_factory=dict)
    means: list[Expression] = field(default_factory=list)
    mixed_form: MixedForm | None = None
    flux_terms: list[FluxTerm] | None = None


def parse_formula(text: str | float, label: str, scope: Scope, allowed: Collection[str]) -> Expression:
    """Parse a formula, and expand its derivatives by the product and chain rules.

    Args:
        text: The formula, or a number.
        label: The name of the formula in error messages, such as "rhs".
        scope: The names that it may use.
        allowed: Which of "t", "fields", "derivatives" (of fields, in space), "time derivatives" (of fields) and
            "means" the formula may contain. Without "t", a definition is taken at t = 0.

    Returns:
        The expression graph. Derivatives of fields appear in it as variables, such as u_x and u1_xx.

    Raises:
        ValueError: If the formula is invalid or ambiguous, or exceeds a size limit.
    """
    # Python's parser applies NFKC to identifiers: it converts the micro sign to the Greek mu, for example.
    normalized_scope = replace(
        scope,
        constants={normalize("NFKC", name): value for name, value in scope.constants.items()},
        field_names=[normalize("NFKC", name) for name in scope.field_names],
        definitions={normalize("NFKC", name): formula for name, formula in scope.definitions.items()},
        functions={normalize("NFKC", name): function for name, function in scope.functions.items()},
    )
    return _ExpressionBuilder(normalized_scope, allowed).parse_text(text, label)


def format_name_suggestion(name: str, known_names: Collection[str]) -> str:
    """Return " Did you mean ...?" with the closest of `known_names`, or "" if none is similar to `name`."""
    matches = difflib.get_close_matches(name, known_names, n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def _explain_syntax_error(source: str, label: str, error: SyntaxError) -> str:
    """Return the probable cause of `error` and its remedy, as a predicate that follows the formula in a message."""
    if re.search(r"~|!(?!=)", source):
        return "has ~ or !, which are not supported. Negate a condition by 1 - (...); compare with <, <=, > or >=."
    if re.search(r"[A-Za-z_)]\w*\s*\.[*/^]|\s\.[*/^]", source):
        return "has .*, ./ or .^. Every operator is elementwise: write *, / and ^."
    if not (equals_sign := re.search("(?<![<>=!])=(?!=)", source)):
        return (
            f"is not a formula: {error.msg}. "
            "Write plain ASCII, with * for every product and matching brackets, as in '2*(u - u**3)'."
        )
    left_side = source[: equals_sign.start()].replace(" ", "")
    if re.search(r"utt|_tt|d_dt\(d_dt|dt(\^|\*\*)?2", left_side):
        return "is of second order in time. Write it as two fields, as in rhs={'u': 'v', 'v': 'laplace(u)'}."
    if label.startswith("rhs") and not re.fullmatch(r"\w+_t|ut|d\w+/?dt|d_dt\(\w+\)|\w+'|rhs", left_side):
        return "is an equation. Rearrange it to the form u_t = ..., then give only its right-hand side."
    return "is an equation. Give only its right-hand side."


def _require_unambiguous(tree: ast.expr, source: str) -> None:
    """Raise ValueError for syntax that Python, NumPy and MATLAB interpret differently."""
    mixes_logical_operators = re.search(r"(?<!\|)\|(?!\|)", source) and re.search(r"&&|\band\b", source)
    for node in ast.walk(tree):
        match node:
            case ast.BinOp(op=ast.Pow(), left=ast.Compare(), right=ast.Compare()):
                raise ValueError("^ is a power, not an exclusive or. Write abs((...) - (...)) for that.")
            case ast.BinOp(op=ast.Pow(), right=exponent) if "^" in source:
                while isinstance(exponent, ast.UnaryOp):
                    exponent = exponent.operand
                is_parenthesized = exponent.end_col_offset != node.end_col_offset
                if isinstance(exponent, ast.BinOp) and not is_parenthesized:
                    raise ValueError("a^b^c is ambiguous. Write (a^b)^c, as in MATLAB, or a^(b^c).")
            case ast.Compare(ops=ops) if {isinstance(op, ast.Gt | ast.GtE) for op in ops} == {True, False}:
                raise ValueError(
                    "it chains comparisons of opposite directions. Parenthesize each, "
                    "as in (x > 0.2)*(x < 0.5), or write 0.2 < x < 0.5."
                )
            case ast.BoolOp(op=ast.Or(), values=values) if mixes_logical_operators:
                if any(isinstance(value, ast.BoolOp) and isinstance(value.op, ast.And) for value in values):
                    raise ValueError("it mixes | with && or `and`, whose precedence is ambiguous. Use & with |.")


@dataclass(frozen=True)
class _ExpressionBuilder:
    """Converts the syntax tree of one formula to an expression graph. See `parse_formula` for the fields."""

    scope: Scope
    allowed: Collection[str]
    derivative_nodes: set[Expression] = field(default_factory=set)  # of the derivatives expanded so far
    parsed_definitions: dict[str, Expression | None] = field(default_factory=dict)  # None while being parsed

    def parse_text(self, text: str | float, label: str) -> Expression:
        """Return the expression for the formula `text`, which error messages call `label`."""
        if isinstance(text, bool) or not isinstance(text, str | Real):
            raise ValueError(
                f"{label} must be a formula in quotes, such as 'sin(pi*x)', or a number; got {text!r:.60}."
            )
        source = " ".join(re.sub("#.*", "", str(text)).split())  # a comment ends with its line
        if len(source) > MAX_FORMULA_LENGTH:
            raise ValueError(
                f"{label} has {len(source)} characters; the limit is {MAX_FORMULA_LENGTH}. "
                "Shorten it by moving numbers to `constants`, and repeated parts to `definitions`."
            )
        try:
            python_source = re.sub(r"\^|&&?|\|\|?", lambda match: OPERATOR_ALIASES[match[0]], source).strip()
            tree = ast.parse(python_source, mode="eval").body
            _require_unambiguous(tree, source)
            expression = self.convert_node(tree, depth=0)
            if "t" in expression.variables and "t" not in self.allowed:  # it comes from a definition
                expression = substitute(expression, {"t": ZERO})
        except SyntaxError as error:
            raise ValueError(f"{label} = {source!r:.200} {_explain_syntax_error(source, label, error)}") from None
        except RecursionError, MemoryError:
            message = f"{label} is nested more than {MAX_NESTING_DEPTH} levels deep. Reduce the nesting."
            raise ValueError(message) from None
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{label} = {source!r:.200}: {error}") from None
        if not all(math.isfinite(float(node.leaf)) for node in expression.nodes if node.op == "number"):
            raise ValueError(
                f"{label} = {source!r:.200} has a constant subexpression that is not finite. "
                "Check it for overflow, division by zero and arguments outside a function's domain."
            )
        return expression

    def convert_node(self, node: ast.expr, depth: int) -> Expression:
        """Return the expression for `node`, which is at nesting level `depth`."""
        if depth > MAX_NESTING_DEPTH:
            raise ValueError(f"it is nested more than {MAX_NESTING_DEPTH} levels deep. Reduce the nesting.")

        def convert_child(child: ast.expr) -> Expression:
            return self.convert_node(child, depth + 1)

        match node:
            case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
                return make_number(value)
            case ast.Name(id=name):
                return self.resolve_name(name)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -convert_child(operand)
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return convert_child(operand)
            case ast.BinOp(op=op) if type(op) in BINARY_OPERATORS:
                # A long sum or product is a left-nested tree. Iterating over it keeps it within MAX_NESTING_DEPTH.
                chain = []
                while isinstance(node, ast.BinOp) and type(node.op) in BINARY_OPERATORS:
                    chain.append(node)
                    node = node.left
                result = convert_child(node)
                for operation in reversed(chain):
                    result = _apply_function(
                        BINARY_OPERATORS[type(operation.op)], result, convert_child(operation.right)
                    )
                return result
            case ast.UnaryOp(op=ast.Invert() | ast.Not()):
                raise ValueError("~ and `not` are not supported. Negate a condition by 1 - (...).")
            case ast.BoolOp(op=op, values=values):
                conditions = [_require_condition(convert_child(value), value) for value in values]
                return self.build_call("min" if isinstance(op, ast.And) else "max", conditions)
            case ast.Compare(left=left, ops=ops, comparators=comparators):
                terms = [convert_child(term) for term in (left, *comparators)]
                return reduce(Expression.__mul__, map(_build_comparison, ops, terms[:-1], terms[1:], strict=True))
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):
                return self.build_call(FUNCTION_ALIASES.get(name, name), [convert_child(arg) for arg in args])
        text = ast.unparse(node)
        remedy = " Pass random values as stfe.Samples(values, x=xs)." if "rand" in text else ""
        raise ValueError(
            f"{text!r:.80} is not allowed. A formula consists of numbers, names, + - * / ** %, comparisons and "
            f"function calls such as sin(x), without a module prefix such as np.{remedy}"
        )

    def resolve_name(self, name: str) -> Expression:
        """Return the constant, the definition or the variable `name`."""
        scope = self.scope
        if name in scope.constants or name == "pi":
            return scope.constants.get(name, make_number(math.pi))
        if name in scope.definitions:
            return self.resolve_definition(name)
        if name in scope.functions:
            raise ValueError(f"{name} is a function. Call it, as in {_format_call(scope.functions[name])}.")
        variables = {axis: axis for axis in scope.axes}
        if "t" in self.allowed:
            variables["t"] = "t"
        if "fields" in self.allowed:
            variables |= {field: UnknownVariable(index).name for index, field in enumerate(scope.field_names)}
        if name in variables:
            return make_variable(variables[name])
        known_names = [*variables, "pi", *scope.constants]
        if name in ("t", *AXES, *scope.field_names):
            raise ValueError(f"it cannot depend on {name}. Write it in terms of {', '.join(known_names)}.")
        known_names += scope.definitions
        field_name, _, suffix = name.rpartition("_")
        if field_name not in scope.field_names:
            remedy = format_name_suggestion(name, known_names)
        elif suffix == "t" and "time derivatives" in self.allowed:
            remedy = f" Write the time derivative as d_dt({field_name})."
        elif suffix == "t":
            raise ValueError(TIME_DERIVATIVE_MESSAGE)
        else:
            remedy = f" Write derivatives as d_dx({field_name}) and laplace({field_name})."
        raise ValueError(
            f"unknown name {name!r}. The defined names are {', '.join(known_names)}; define any other in `constants` "
            f"or `definitions`. The fields are {', '.join(scope.field_names)}: one for each entry of rhs.{remedy}"
        )

    def resolve_definition(self, name: str) -> Expression:
        """Return the expression of the definition `name`, which is parsed once."""
        parsed = self.parsed_definitions
        if name not in parsed:
            parsed[name] = None
            builder = replace(self, allowed=(*self.allowed, "t"))
            parsed[name] = builder.parse_text(self.scope.definitions[name], f"the definition {name}")
        expression = parsed[name]
        if expression is None:
            raise ValueError(f"{name} is defined in terms of itself. Remove the cycle from `definitions`.")
        return expression

    def build_call(self, name: str, args: list[Expression]) -> Expression:
        """Return the function or the operator `name` applied to `args`."""
        argument_counts = ARGUMENT_COUNTS | dict.fromkeys((*DIFFERENTIAL_OPERATORS, *OTHER_OPERATORS), 1)
        if name in self.scope.functions:
            return self.build_function_call(self.scope.functions[name], args)
        field_indices = {f"d_d{field_name}": index for index, field_name in enumerate(self.scope.field_names)}
        argument_counts |= dict.fromkeys(field_indices, 1)
        if name in RANDOM_FUNCTIONS:
            raise ValueError(
                f"unknown function {name!r}: formulas are deterministic. For a random initial condition, "
                "generate the values with NumPy and pass initial=stfe.Samples(values, x=xs)."
            )
        if name not in argument_counts:
            if name in self.scope.definitions:
                raise ValueError(f"{name} is a definition, which takes no arguments. Write {name} without brackets.")
            for pattern, remedy in UNKNOWN_FUNCTION_REMEDIES.items():
                if re.fullmatch(pattern, name):
                    raise ValueError(f"unknown function {name!r}. {remedy}")
            known_names = [*self.scope.functions, *argument_counts]
            raise ValueError(
                f"unknown function {name!r}.{format_name_suggestion(name, known_names)} The functions are "
                f"{', '.join(known_names)}; tabulate any other in `functions`."
            )
        if name in ("min", "max") and len(args) > 2:
            return reduce(lambda a, b: apply_operation(name, a, b), args)
        if len(args) != argument_counts[name]:
            raise ValueError(f"{name} takes {argument_counts[name]} argument(s), not {len(args)}.")
        if name in ARGUMENT_COUNTS:
            return _apply_function(name, *args)
        if name == "mean":
            return self.build_mean(args[0])
        if name in field_indices:
            return self.build_field_derivative(name, field_indices[name], args[0])
        return self.build_derivative(name, args[0])

    def build_function_call(self, function: TabulatedFunction, args: list[Expression]) -> Expression:
        """Return the tabulated `function` at `args`. Its own arguments in another order are rejected as a mistake."""
        names = function.argument_names
        variables = {make_variable(name): name for name in (*AXES, "t")}
        variables |= {make_variable(UnknownVariable(i).name): name for i, name in enumerate(self.scope.field_names)}
        passed_names = [variables.get(arg) for arg in args]
        if len(args) != len(names):
            raise ValueError(f"{function.name} takes {len(names)} argument(s), as in {_format_call(function)}.")
        if set(passed_names) == set(names) and tuple(passed_names) != names:
            raise ValueError(
                f"the arguments of {function.name} are in the wrong order. Write {_format_call(function)}."
            )
        return make_function_call(function, args)

    def build_field_derivative(self, name: str, field_index: int, argument: Expression) -> Expression:
        """Return the partial derivative `name`, such as d_du, of `argument` with respect to a field."""
        unknown_variables = select_unknown_variables(argument.variables)
        has_derivatives = any(v.axes or v.unknown >= len(self.scope.field_names) for v in unknown_variables)
        if has_derivatives or self.has_means(argument):
            raise ValueError(
                f"{name} is a partial derivative, not a variational one, so its argument cannot contain a mean or a "
                "derivative of a field. Write the variation of those terms out."
            )
        return self.limit_size(differentiate_by_field(argument, field_index))

    def has_means(self, expression: Expression) -> bool:
        """Return whether `expression` contains a mean."""
        return any(get_mean_symbol(index) in expression.variables for index in range(len(self.scope.means)))

    def build_mean(self, argument: Expression) -> Expression:
        """Return the variable that stands for the mean of `argument` over the domain."""
        means = self.scope.means
        if "means" not in self.allowed:
            raise ValueError("it cannot contain mean(...), which is available in rhs and in queries of a solution.")
        if self.has_means(argument):
            raise ValueError("it has a mean within a mean. Expand it, as in mean(u**2) - mean(u)**2.")
        if argument not in means:
            means.append(argument)
        return make_variable(get_mean_symbol(means.index(argument)))

    def build_derivative(self, name: str, argument: Expression) -> Expression:
        """Return the differential operator `name` applied to `argument`."""
        axes = self.scope.axes
        has_fields = bool(select_unknown_variables(argument.variables))
        if name == "d_dt":
            if has_fields and "time derivatives" not in self.allowed:
                raise ValueError(TIME_DERIVATIVE_MESSAGE)
            if self.has_means(argument) or any(map(is_derivative, argument.variables)):
                raise ValueError(
                    "d_dt of a mean or of a derivative of a field is not supported. Write it in terms of d_dt of the "
                    "fields, or take a difference quotient in t."
                )
            return self.limit_size(differentiate_in_time(argument))
        if has_fields and "derivatives" not in self.allowed:
            raise ValueError(f"it cannot contain a derivative of a field. Remove {name}.")
        if name == "laplace":
            return sum((self.differentiate(self.differentiate(argument, axis), axis) for axis in axes), ZERO)
        if name == "gradient_squared":
            return sum((self.differentiate(argument, axis) ** 2 for axis in axes), ZERO)
        axis = name.rstrip("2")[-1]
        if axis not in axes:
            raise ValueError(f"{name} needs an axis {axis!r}. Add it to `domain`.")
        derivative = self.differentiate(argument, axis)
        return self.differentiate(derivative, axis) if name.endswith("2") else derivative

    def differentiate(self, expression: Expression, axis: str) -> Expression:
        """Return the total derivative along `axis`."""
        derivative = self.limit_size(differentiate_along_axis(expression, axis, self.scope.mixed_form))
        terms = self.scope.flux_terms
        if terms is None or not is_flux(expression, axis):
            return derivative
        terms.append(FluxTerm(axis, expression, f"[{len(terms)}]"))
        return derivative + make_variable(terms[-1].symbol)

    def limit_size(self, result: Expression) -> Expression:
        """Return the derivative `result`, or raise ValueError if the formula now exceeds `derivative_node_limit`.

        A derivative multiplies the node count by a bounded factor, so a check after each one bounds the whole formula.
        """
        self.derivative_nodes.update(result.nodes)
        limit = derivative_node_limit.get()
        if len(self.derivative_nodes) > limit:
            raise ValueError(
                f"its derivatives expand to more than {limit:,} operations, which is the limit. "
                "Nest fewer derivatives, or write their simplified result."
            )
        return result


def _format_call(function: TabulatedFunction) -> str:
    return f"{function.name}({', '.join(function.argument_names)})"


def _apply_function(name: str, *args: Expression) -> Expression:
    """Return the elementwise function or operator `name` of `args`. mod(a, b) has the sign of b, as in NumPy."""
    if name == "mod":
        dividend, divisor = args
        if divisor is ZERO:
            raise ValueError("the divisor of mod or % is 0. Use a period other than 0.")
        return dividend - divisor * apply_operation("floor", dividend / divisor)
    return apply_operation(name, *args)


def _require_condition(operand: Expression, syntax: ast.expr) -> Expression:
    """Return `operand` if it is a logical combination of conditions, and raise ValueError otherwise.

    `and` and `or` are evaluated as min and max, which is valid only for such operands.
    """
    conditions = {ZERO, ONE}
    for node in operand.nodes:
        branches = node.args[1:] if node.op == "where" else node.args
        preserves_conditions = node.op in ("*", "min", "max", "where") or (node.op == "-" and node.args[0] is ONE)
        if node.op in ("<", "<=", "heaviside") or (preserves_conditions and conditions.issuperset(branches)):
            conditions.add(node)
    if operand not in conditions:
        raise ValueError(
            f"`and`, `or`, & and | combine conditions, and {ast.unparse(syntax)!r:.80} is not one. "
            "Write a comparison, as in x > 0.2 & x < 0.5, and put the whole condition in brackets within a sum or "
            "product; or use min, max or where."
        )
    return operand


def _build_comparison(op: ast.cmpop, a: Expression, b: Expression) -> Expression:
    """Return the comparison of `a` and `b`, expressed with "<" or "<="."""
    if isinstance(op, ast.Gt | ast.GtE):
        a, b = b, a
    elif not isinstance(op, ast.Lt | ast.LtE):
        raise ValueError("compare with <, <=, > or >= only.")
    return apply_operation("<" if isinstance(op, ast.Lt | ast.Gt) else "<=", a, b)
