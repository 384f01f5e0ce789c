"""Temporal domain decomposition (section 3.3): each window starts from the final state of the previous one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..pde.problem import Problem
from ..symbolic.jets import JetLayout
from ..util.deadline import check_deadline
from .window import Lifting, Window


@dataclass(frozen=True, eq=False)
class Model:
    """An approximation of u that is piecewise in time, with one network for each window.

    A *state* is the jets [channels, unknowns, points] at the end of a window, with zero time derivatives. It is the
    initial state of the next window. For the first window the argument `state` is None.

    Attributes:
        problem: The problem that the model approximates.
        liftings: By unknown, a function that equals u₀ at t = 0 and replaces it in the first window.
        windows: Consecutive windows from t = 0.
    """

    problem: Problem
    liftings: Mapping[int, Lifting] = field(default_factory=dict)
    windows: tuple[Window, ...] = ()

    @property
    def t_reached(self) -> float:
        """The end time of the last window, or 0 if there is none."""
        return self.windows[-1].t1 if self.windows else 0.0

    def append_window(self, window: Window) -> Model:
        """Return a copy of the model with `window` added at the end."""
        return replace(self, windows=(*self.windows, window))

    def truncate(self, window_count: int) -> Model:
        """Return a copy of the model with `windows[:window_count]`."""
        return replace(self, windows=self.windows[:window_count])

    def evaluate_initial_state(self, x: Tensor, t: Tensor, layout: JetLayout) -> Tensor:
        """Return the jets of the first window's initial state: for each unknown, its lifting function or else u₀."""
        equation = self.problem.equation
        jets = [
            self.liftings[unknown].evaluate_jet(x, t, layout)
            if unknown in self.liftings
            else equation.evaluate_formula_jet(initial_state, x, 0.0, layout)
            for unknown, initial_state in enumerate(equation.initial_states)
        ]
        return torch.stack(jets, 1)

    def iterate_final_states(self, x: Tensor, layout: JetLayout) -> Iterator[Tensor]:
        """Yield the final state of each window at `x` [points, dim]."""
        state = None
        for window in self.windows:
            check_deadline()
            state = self.propagate_state(window, x, state, layout)
            yield state

    def compute_final_state(self, x: Tensor, layout: JetLayout) -> Tensor | None:
        """Return the final state of the last window at `x` [points, dim], or None if there is no window."""
        final_state = None
        for state in self.iterate_final_states(x, layout):
            final_state = state
        return final_state

    def propagate_state(self, window: Window, x: Tensor, state: Tensor | None, layout: JetLayout) -> Tensor:
        """Return the final state of `window` at `x`, from its initial `state`: v_(k+1)(x) = u_k(x, t_k)."""
        t = torch.full_like(x[:, 0], window.t1)
        return window.compute_final_state(x, self.compute_input_jets(window, x, t, state, layout), layout)

    def compute_input_jets(
        self, window: Window, x: Tensor, t: Tensor, state: Tensor | None, layout: JetLayout
    ) -> Tensor:
        """Return the jets [channels, unknowns + features, points] of the initial state and of the input features."""
        is_at_zero = None
        if state is None and self.liftings:
            # A lifting series has Gibbs oscillations at t = 0. Evaluate such points at t1, and overwrite them below.
            is_at_zero = t == 0
            t = t.where(~is_at_zero, window.t1)
        if state is None:
            state = self.evaluate_initial_state(x, t, layout)
        feature_jets = [
            (feature, feature.evaluate_jets(self.problem.components[index], x, t, state[:, index], layout))
            for index, features in enumerate(window.input_features)
            for feature in features
        ]
        if is_at_zero is not None and is_at_zero.any():
            state[..., is_at_zero] = self.problem.equation.evaluate_initial_jets(x[is_at_zero], layout)
            for feature, jets in feature_jets:
                jets[:, : feature.vanishing_count, is_at_zero] = 0
        input_jets = torch.cat([state, *(jets for _, jets in feature_jets)], 1)
        for index, response in window.jump_responses.items():
            input_jets[:, index] += response.evaluate_jet(x, t, layout)
        return input_jets

    def evaluate_jet(self, x: Tensor, t: Tensor, layout: JetLayout, point_indices: Tensor | None = None) -> Tensor:
        """Return the jets [channels, unknowns, queries]. A time at which two windows meet belongs to the earlier one.

        Args:
            x: The spatial points, [points, dim]. Each is propagated through the windows once, for all its queries.
            t: The time of each query, [queries].
            layout: The channels to compute.
            point_indices: The row of `x` for each query, [queries]. By default, query i has row i.
        """
        if point_indices is None:
            point_indices = torch.arange(len(x), device=x.device)
        if not self.windows:
            return self.problem.equation.evaluate_initial_jets(x[point_indices], layout)
        window_indices = torch.bucketize(t, t.new_tensor([window.t1 for window in self.windows[:-1]]))
        last_window_by_point = window_indices.new_zeros(len(x))
        last_window_by_point.scatter_reduce_(0, point_indices, window_indices, "amax")
        jet_shape = layout.channel_count, self.problem.operator.unknown_count
        u = t.new_empty(*jet_shape, len(t))
        state = t.new_empty(*jet_shape, len(x))
        for index, window in enumerate(self.windows[: int(window_indices.max()) + 1]):
            query_indices = (window_indices == index).nonzero()[:, 0]
            rows, query_t = point_indices[query_indices], t[query_indices]
            has_later_query = last_window_by_point > index
            if index == 0 or window.jump_responses:
                if len(rows):
                    query_state = state[..., rows] if index else None
                    input_jets = self.compute_input_jets(window, x[rows], query_t, query_state, layout)
                    u[..., query_indices] = window.evaluate_jet(x[rows], query_t, input_jets, layout)
                if has_later_query.any():
                    later_state = state[..., has_later_query] if index else None
                    state[..., has_later_query] = self.propagate_state(window, x[has_later_query], later_state, layout)
                continue
            # The inputs of any other window do not depend on time, so all queries of a point share them.
            is_active = last_window_by_point >= index
            active_x = x[is_active]
            end_times = torch.full_like(active_x[:, 0], window.t1)
            input_jets = self.compute_input_jets(window, active_x, end_times, state[..., is_active], layout)
            active_indices = is_active.cumsum(0)[rows] - 1
            u[..., query_indices] = window.evaluate_jet(x[rows], query_t, input_jets[..., active_indices], layout)
            later_inputs = input_jets[..., has_later_query[is_active]]
            state[..., has_later_query] = window.compute_final_state(x[has_later_query], later_inputs, layout)
        return u
