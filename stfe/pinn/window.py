"""One time window: the inputs of its network (section 3.2), and the map from the network's output to u."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from ..pde.front_profile import FrontProfile
from ..pde.problem import Problem
from ..symbolic.jets import JetLayout, build_coordinate_jet
from ..util.deadline import check_deadline
from .extensions.coordinate_encodings import CoordinateEncoding
from .network import Network

# Entries of one layer's jets in a chunk of points: they fit a CPU's cache, or amortize a GPU's kernel launches.
CHUNK_ENTRY_COUNTS = {"cpu": 2**18, "cuda": 2**24}
MIN_LOCAL_TIME = 1e-30  # keeps negative powers of τ finite at the start of a window


class Lifting(Protocol):
    """Extension: a function of x and t that contains the non-smooth part of one unknown, so that no network has to."""

    @property
    def truncation_error(self) -> float:
        """The rms over space and time of the error from truncating its series."""

    def evaluate_jet(self, x: Tensor, t: Tensor, layout: JetLayout) -> Tensor:
        """Return the jet [channels, points] at `x` [points, dim] and `t` [points]."""


class InputFeature(Protocol):
    """Extension: network inputs in addition to the paper's coordinates, time and initial state."""

    @property
    def count(self) -> int:
        """The number of inputs."""

    @property
    def vanishing_count(self) -> int:
        """The number of leading inputs that are defined as zero at t = 0, where they cannot be evaluated."""

    def evaluate_jets(self, problem: Problem, x: Tensor, t: Tensor, state: Tensor, layout: JetLayout) -> Tensor:
        """Return the jets [channels, count, points].

        `problem` is the field's entry of `Problem.components`, and `state` the jet [channels, points] of its initial
        state in the window.
        """


@dataclass(frozen=True, eq=False)
class Window:
    """The approximation of u on [t0, t1] by one network N.

    The window's initial state v is u₀ (or its lifting function) in the first window, and the final state of the
    previous window in the others. In the paper, u = N(x, t, v(x)). Extension: with τ = (t − t0) / (t1 − t0),

        u = centre + scale · N      if the initial condition is a penalty term,
        u = v + scale · τ^p · N     if it is a hard constraint.

    In a system, u, v and N have one entry for each unknown of `Operator`. An auxiliary unknown has no initial
    condition, so it has no factor τ^p.

    The argument `input_jets` of the methods is the result of `Model.compute_input_jets`: the jets
    [channels, unknowns + features, points] of v and then of `input_features`.

    Attributes:
        t0: The start time.
        t1: The end time.
        encodings: The encoding of each spatial coordinate.
        network: The architecture of N.
        theta: The parameters of N.
        hard_start: Extension: whether the initial condition is a hard constraint.
        centres: Extension: the offset of each unknown. The initial-condition embedding is (v − centre) / scale.
        scales: Extension: the magnitude of u − centre, for each unknown.
        time_exponent: Extension: p. It is below 1 if u departs from a non-smooth v faster than linearly in t, and the
            time input of N is then 2√τ − 1.
        input_features: For each field, further inputs of N. The paper has none.
        uses_initial_feature: Whether v is an input of N. This is the paper's initial-condition embedding.
        jump_responses: Extension: by field, a function that is added to v if the problem's data jump at t0. The inputs
            of such a window depend on time.
        front_profile: Extension: under degenerate diffusion, the map from centre + scale · N to u. It needs the initial
            condition as a penalty term.
    """

    t0: float
    t1: float
    encodings: tuple[CoordinateEncoding, ...]
    network: Network
    theta: Tensor
    hard_start: bool = False
    centres: tuple[float, ...] = (0.0,)
    scales: tuple[float, ...] = (1.0,)
    time_exponent: float = 1.0
    input_features: tuple[tuple[InputFeature, ...], ...] = ((),)
    uses_initial_feature: bool = True
    jump_responses: Mapping[int, Lifting] = field(default_factory=dict)
    front_profile: FrontProfile | None = None

    @property
    def length(self) -> float:
        """The duration t1 − t0."""
        return self.t1 - self.t0

    @property
    def field_count(self) -> int:
        """The number of fields, which are the first unknowns."""
        return len(self.input_features)

    @property
    def has_initial_loss(self) -> bool:
        """Whether the initial condition needs a loss term. The hard constraint does not enforce it if p = 0."""
        return not self.hard_start or self.time_exponent == 0

    @cached_property
    @torch.inference_mode(False)  # autograd may need the result later
    def _normalization(self) -> tuple[Tensor, Tensor]:
        """`centres` and `scales` as columns [unknowns, 1]."""
        centres, scales = torch.tensor([self.centres, self.scales], dtype=torch.float64, device=self.theta.device)
        return centres[:, None], scales[:, None]

    def assemble_inputs(self, x: Tensor, t: Tensor, input_jets: Tensor, layout: JetLayout) -> Tensor:
        """Return the network's input jets [channels, inputs, points] at `x` [points, dim] and `t` [points].

        Their order is: the encoded coordinates, the time, the initial-condition embedding, and the input features.
        """
        jets = []
        for axis, encoding in enumerate(self.encodings):
            channel = layout.gradient_channels.start + axis
            jets += encoding.encode_coordinate(build_coordinate_jet(x[:, axis], channel, layout), layout)
        jets.append(self._encode_time(t, layout))
        state, features = input_jets.tensor_split([self.network.output_count], 1)
        inputs = [torch.stack(jets, 1)]
        if self.uses_initial_feature:
            centres, scales = (values.to(state) for values in self._normalization)
            inputs.append(torch.cat([state[:1] - centres, state[1:]]) / scales)
        return torch.cat([*inputs, features], 1)

    def _encode_time(self, t: Tensor, layout: JetLayout) -> Tensor:
        """Return the jet of the time input: t in the paper; 2τ − 1 with encoded coordinates; 2√τ − 1 if p ≠ 1."""
        jet = build_coordinate_jet(t, 1, layout)
        if self.time_exponent == 1:
            kind = "raw" if self.encodings[0].kind == "raw" else "line"
            return CoordinateEncoding(kind, self.t0, self.t1).encode_coordinate(jet, layout)[0]
        sqrt_tau = ((t - self.t0) / self.length).clamp(min=MIN_LOCAL_TIME).sqrt()
        jet[0] = 2 * sqrt_tau - 1
        jet[1:2] = 1 / (sqrt_tau * self.length)
        return jet

    def apply_ansatz(self, output: Tensor, t: Tensor, input_jets: Tensor, layout: JetLayout) -> Tensor:
        """Return the jets of u from the network's `output`, both [channels, unknowns, points]; equal in the paper."""
        centres, scales = (values.to(output) for values in self._normalization)
        if not self.hard_start:
            u = scales * output
            u = torch.cat([u[:1] + centres, u[1:]])
            return self.front_profile.apply(u, 2 * self.scales[0], layout) if self.front_profile else u
        tau = (t - self.t0) / self.length
        exponent = self.time_exponent
        fields = slice(self.field_count)
        factors = scales * tau**exponent
        factors[fields.stop :] = scales[fields.stop :]
        u = torch.addcmul(input_jets[:, : len(scales)], factors, output)
        # By the product rule, u_t has the further term scale · p τ^(p − 1) · N / length.
        product_rule_term = output[:1, fields]
        if exponent != 1:
            product_rule_term = exponent * tau.clamp(min=MIN_LOCAL_TIME) ** (exponent - 1) * product_rule_term
        u[1:2, fields] += scales[fields] / self.length * product_rule_term
        return u

    def scale_to_pressure(self, residual: Tensor, u: Tensor) -> Tensor:
        """Return `residual`, times `FrontProfile.compute_pressure_factor` of the values `u` if there are fronts."""
        if self.front_profile is None:
            return residual
        return residual * self.front_profile.compute_pressure_factor(u, 2 * self.scales[0])

    def compute_mismatch(self, actual: Tensor, expected: Tensor) -> Tensor:
        """Return the difference of two values of a field, or of their pressures if there are fronts."""
        if self.front_profile:
            floor = self.front_profile.floor
            actual, expected = (self.scale_to_pressure(u - floor, u) for u in (actual, expected))
        return actual - expected

    def evaluate_jet(self, x: Tensor, t: Tensor, input_jets: Tensor, layout: JetLayout) -> Tensor:
        """Return the jets [channels, unknowns, points] at `x` [points, dim] and `t` [points], in double precision."""
        entries_per_point = layout.channel_count * max(self.network.width, self.network.rbf_count)
        chunk_size = max(1, CHUNK_ENTRY_COUNTS[x.device.type] // entries_per_point)
        theta = self.theta.double()
        u = input_jets.new_empty(layout.channel_count, self.network.output_count, len(x))
        with torch.inference_mode():
            for first_index in range(0, len(x), chunk_size):
                check_deadline()
                chunk = slice(first_index, first_index + chunk_size)
                inputs = self.assemble_inputs(x[chunk], t[chunk], input_jets[..., chunk], layout)
                output = self.network(theta, inputs, layout)
                u[..., chunk] = self.apply_ansatz(output, t[chunk], input_jets[..., chunk], layout)
        return u

    def compute_final_state(self, x: Tensor, input_jets: Tensor, layout: JetLayout) -> Tensor:
        """Return the jets at t1 with their time derivatives set to zero: the initial state of the next window."""
        state = self.evaluate_jet(x, x.new_full((len(x),), self.t1), input_jets, layout)
        state[1:2] = 0
        return state

    def compute_rbf_centres(self, theta: Tensor | None = None) -> Tensor:
        """Return the RBF centres [rbfs, dim] in the coordinates of the domain. `theta` defaults to the window's."""
        theta = self.network.get_feature_parameters(self.theta if theta is None else theta)
        encoded_centres = self.network.unpack_parameters(theta)[0]
        centres_by_axis = encoded_centres.split([encoding.input_count for encoding in self.encodings])
        pairs = zip(self.encodings, centres_by_axis, strict=True)
        return torch.stack([encoding.decode_coordinate(y) for encoding, y in pairs], 1)
