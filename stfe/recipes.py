"""The settings of the two training methods, or recipes. `dataclasses.replace` makes an ablation.

The class names, and the names and values of the settings, are part of cache keys and saved files.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from types import NoneType
from typing import Any, ClassVar, get_args

import numpy as np
import torch

from .symbolic.activations import ACTIVATIONS, DEFAULT_ACTIVATION

type Residual = Callable[[Mapping[str, torch.Tensor]], torch.Tensor]

USER_DEFINED_COMPONENTS = ("features", "residuals", "optimiser")
MAX_PRECISE_PARAMETER_COUNT = 6000
MAX_BLUR_COUNT = 8


@dataclass(frozen=True)
class Recipe:
    """The base class of `Paper` and `Precise`. It validates each plain setting against its type annotation.

    Attributes:
        activation: The function of the hidden units: "tanh", "sin", or "silu", which is z / (1 + exp(−z)).
        features: A user-defined embedding, which the perceptron receives in addition to the RBF embedding: a module
            from the spatial inputs, of shape (points, inputs), to features of shape (points, outputs).
        residuals: User-defined loss terms. Each is a function of a dict with the fields, their derivatives, the
            coordinates and the constants, each of shape (times, points). It returns shape (times, points) or (times,),
            and the mean square of its result is added to the loss.
    """

    VERSION: ClassVar[int]  # increment it when the method's results change, which invalidates stored runs
    NON_NEGATIVE_SETTINGS: ClassVar[tuple[str, ...]]  # every other numeric setting must be positive

    activation: str = field(default=DEFAULT_ACTIVATION, kw_only=True)
    features: torch.nn.Module | None = field(default=None, kw_only=True)
    residuals: Sequence[Residual] = field(default=(), kw_only=True)

    @classmethod
    def settings(cls) -> list[Field[Any]]:
        """Return the fields that are plain data, which excludes the user-defined components."""
        return [setting for setting in fields(cls) if setting.name not in USER_DEFINED_COMPONENTS]

    def __post_init__(self) -> None:
        if not isinstance(self.features, torch.nn.Module | None):
            raise ValueError(f"features must be an instance of a torch.nn.Module, got {self.features!r:.60}.")
        if not isinstance(self.residuals, list | tuple) or not all(map(callable, self.residuals)):
            raise ValueError(f"residuals must be a list of functions, got {self.residuals!r:.60}.")
        object.__setattr__(self, "residuals", tuple(self.residuals))
        for setting in self.settings():
            object.__setattr__(self, setting.name, self._validate_setting(setting))

    def _validate_setting(self, setting: Field[Any]) -> bool | int | float | str | None:
        """Return the value of `setting` as the built-in type that it is annotated with, or raise ValueError."""
        name = setting.name
        value = getattr(self, name)
        allowed_types = get_args(setting.type) or (setting.type,)
        label = f"{type(self).__name__}({name}={value!r})"
        if value is None and NoneType in allowed_types:
            return None
        if name == "activation":
            if not (isinstance(value, str) and value in ACTIVATIONS):
                raise ValueError(f"{label}: activation must be one of {', '.join(map(repr, ACTIVATIONS))}.")
            return str(value)
        if bool in allowed_types:
            if not isinstance(value, bool | np.bool_):
                raise ValueError(f"{label}: {name} must be True or False.")
            return bool(value)

        requires_integer = int in allowed_types
        allows_zero = name in self.NON_NEGATIVE_SETTINGS
        is_number = isinstance(value, Integral if requires_integer else Real) and not isinstance(value, bool)
        if not (is_number and math.isfinite(value) and (value > 0 or (allows_zero and value == 0))):
            expected_sign = "non-negative" if allows_zero else "positive"
            expected_type = "integer" if requires_integer else "finite number"
            raise ValueError(f"{label}: {name} must be a {expected_sign} {expected_type}.")
        return int(value) if requires_integer else float(value)

    def to_dict(self) -> dict[str, Any]:
        """Return the class name, the version and the plain settings, as cache keys and saved files contain them.

        The default activation is omitted.
        """
        values = {setting.name: getattr(self, setting.name) for setting in self.settings()}
        if self.activation == DEFAULT_ACTIVATION:
            del values["activation"]
        return {"name": type(self).__name__, "version": self.VERSION, **values}


@dataclass(frozen=True)
class Paper(Recipe):
    """Wang and Chen's recipe: Adam in single precision, penalty terms for all conditions, and equal time windows.

    It trains for a fixed number of epochs, and accepts no `tol`. `stfe.pinn` gives the formulas.

    The settings from `width` to `initial_points` are stated in the paper. Those marked "Chosen" are left open by its
    available text, and those marked "Extension" are not part of its method.

    Attributes:
        width: The number of units in each hidden layer.
        depth: The number of hidden layers.
        rbfs: The number of Gaussian RBFs. 0 disables the RBF embedding.
        initial_feature: Whether the window's initial state is a network input: the initial-condition embedding.
        windows: The number of time windows.
        epochs: The number of epochs in each window. The paper's "iterations" are interpreted as epochs.
        learning_rate: The initial learning rate of each window.
        decay_every: The number of epochs after which the learning rate is divided by 10.
        least_learning_rate: The lower bound of the learning rate.
        boundary_weight: The weight of the boundary loss.
        initial_weight: The weight of the initial loss, and of the continuity of u between windows.
        batch: The batch size. None is 64 in 1D, 2,048 in 2D and 4,096 in 3D.
        interior_points: The number of interior collocation points in each window. None is a grid of spacing 0.01 in
            1D, 500,000 in 2D and 2,000,000 in 3D.
        boundary_points: The number of boundary points in each window, on all faces together. None is a grid of spacing
            0.01 in 1D, 1,200 in 2D and 60,000 in 3D.
        initial_points: The number of initial points in each window. None is a grid of spacing 0.002 in 1D, 800 in 2D
            and 1,000 in 3D.
        shape_range: Chosen. The initial RBF shape parameters are uniform on (0, shape_range).
        even_centres: Chosen. Whether the paper's "uniformly distributed" RBF centres are evenly spaced (Sobol points
            in 2D and 3D), or else drawn at random.
        whole_conditions: Chosen. Whether each step uses all boundary and initial points, or else one batch of each.
        periodic_slope: Chosen. Whether a periodic boundary condition matches the derivative along its axis as well
            as u.
        rate_weight: Chosen. The weight of the continuity of u_t between windows.
        warm_start: Chosen. Whether a window starts from the previous window's parameters, or else from new ones.
        steps_per_epoch: Chosen. The number of steps in an epoch. None is one pass over the interior points.
        loss_tolerance: Chosen. A window stops early when the mean loss of an epoch is at most this value.
        activation: Extension. "sin" or "silu" in place of "tanh"; see `Recipe`.
        features: Extension. A user-defined spatial embedding; see `Recipe`.
        residuals: Extension. User-defined loss terms; see `Recipe`.
        optimiser: Extension. A replacement for Adam, called as `optimiser(parameters, lr=...)`, such as a class of
            `torch.optim`. The recipe's learning rate and schedule apply to it.

    Raises:
        ValueError: If a setting has the wrong type or is out of range.
    """

    VERSION = 1
    NON_NEGATIVE_SETTINGS = ("rbfs", "loss_tolerance", "rate_weight", "boundary_weight", "initial_weight")

    # Stated in the paper.
    width: int = 64
    depth: int = 5
    rbfs: int = 500
    initial_feature: bool = True
    windows: int = 1
    epochs: int = 500
    learning_rate: float = 1e-3
    decay_every: int = 100
    least_learning_rate: float = 1e-5
    boundary_weight: float = 1.0
    initial_weight: float = 500.0
    batch: int | None = None
    interior_points: int | None = None
    boundary_points: int | None = None
    initial_points: int | None = None

    # Chosen.
    shape_range: float = 5.0
    even_centres: bool = False
    whole_conditions: bool = False
    periodic_slope: bool = True
    rate_weight: float = 1.0
    warm_start: bool = False
    steps_per_epoch: int | None = None
    loss_tolerance: float = 0.0

    optimiser: Callable[..., torch.optim.Optimizer] | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class Precise(Recipe):
    """This project's recipe: small networks in double precision, trained by Levenberg–Marquardt until `tol` is met.

    It adapts the time windows and the network size. With `steps` it has a fixed budget instead, for ablations: equal
    windows, one network size, and no `tol`. All of its settings are chosen by this project.

    Attributes:
        width: The initial number of units in each hidden layer. It grows as the tolerance requires.
        depth: The number of hidden layers.
        rbfs: The initial number of Gaussian RBFs. It grows as the tolerance requires. 0 disables the RBF embedding.
        sharpness: The initial shape parameter of an RBF, times the mean distance to its nearest neighbours.
        initial_feature: Whether the window's initial state is a network input: the initial-condition embedding.
        lift: Whether the first window may replace u₀ by a lifting function: the solution of the heat equation from u₀.
        hard_start: Whether the initial condition is a hard constraint, or else a penalty term.
        steps: For a fixed budget, the number of optimizer steps in each window. None trains until `tol` is met.
        windows: For a fixed budget, the number of equal windows. None is one. It requires `steps`.
        blurs: The number of copies of the initial state, smoothed by the heat kernel, that are further network inputs;
            at most 8. They are used only with `initial_feature` and `lift`, and not in a parametric problem.
        activation: The function of the hidden units: "tanh", "sin" or "silu"; see `Recipe`.
        features: A user-defined spatial embedding; see `Recipe`.
        residuals: User-defined loss terms; see `Recipe`.

    Raises:
        ValueError: If a setting has the wrong type or is out of range, or the network exceeds 6,000 parameters.
    """

    VERSION = 7
    NON_NEGATIVE_SETTINGS = ("rbfs", "blurs")

    width: int = 16
    depth: int = 3
    rbfs: int = 16
    sharpness: float = 0.8
    initial_feature: bool = True
    lift: bool = True
    hard_start: bool = True
    steps: int | None = None
    windows: int | None = None
    blurs: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        # The exact count depends on the problem, and is checked again when the network is built.
        hidden_parameter_count = (self.depth - 1) * self.width * (self.width + 1)
        input_output_parameter_count = (5 + self.blurs) * self.width
        rbf_parameter_count = 5 * self.rbfs
        require_trainable_size(hidden_parameter_count + input_output_parameter_count + rbf_parameter_count, self)
        if self.blurs > MAX_BLUR_COUNT:
            raise ValueError(f"Precise(blurs={self.blurs}) is above the limit of {MAX_BLUR_COUNT}. Reduce blurs.")
        if self.windows and not self.steps:
            raise ValueError(
                f"Precise(windows={self.windows}) is part of a fixed budget, and requires steps. "
                "Set steps, or omit windows."
            )


def require_trainable_size(parameter_count: int, recipe: Precise) -> None:
    """Raise ValueError if a network of `recipe`, with at least `parameter_count` parameters, is above the limit."""
    if parameter_count > MAX_PRECISE_PARAMETER_COUNT:
        raise ValueError(
            f"Precise(width={recipe.width}, depth={recipe.depth}, rbfs={recipe.rbfs}) has {parameter_count:,} or more "
            f"parameters, and the limit is {MAX_PRECISE_PARAMETER_COUNT:,}, including those of features: the cost of a "
            "Levenberg–Marquardt step is cubic in their number. Use the default size, which grows as tol requires, "
            "or train a large network by Adam with stfe.Paper(width=..., depth=...)."
        )
