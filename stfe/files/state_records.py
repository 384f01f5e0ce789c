"""Conversion between the state of a trainer and its stored record. The keys and list orders are the file format."""

from dataclasses import replace

import numpy as np
import torch

from ..adaptive.error_budget import ErrorBudget
from ..adaptive.policy import MAX_LENGTH_GROWTH
from ..adaptive.state import INITIAL_LINEAR_GAIN, AdaptiveState
from ..estimation.estimator import ErrorEstimate
from ..estimation.propagation import ErrorContribution, PropagatedError
from ..pinn.model import Model
from ..pinn.trainer import PaperState
from ..spectral.mesh import Mesh
from .model_records import Record, decode_window, encode_window


def encode_state(state: PaperState | AdaptiveState) -> Record:
    """Return the record of `state`, without its model."""
    if isinstance(state, PaperState):
        return {"training": state.is_training, "epoch": state.epoch, "adam": state.optimizer_state}
    budget = state.budget
    return {
        "sweep": state.pass_index,
        "budget": {
            "aim": budget.target_error,
            "times": budget.times,
            "weights": budget.amplifications,
            "field_units": budget.field_units,
        },
        "plan": [encode_window(window) for window in state.planned_windows],
        "pace": {
            "length": state.window_length,
            "growth_limit": state.growth_limit,
            "gain": state.error_gain,
            "linear_gain": state.linear_gain,
        },
        "members": state.worst_instances,
        "failed_checks": state.failed_check_errors,
        "estimate": state.estimate and _encode_estimate(state.estimate),
    }


def decode_paper_state(record: Record, model: Model) -> PaperState:
    """Return the state of a validated `record`, which was stored with `model`."""
    if not model.windows:
        return PaperState(model)
    return PaperState(model, record["epoch"], record["training"], record["adam"])


def decode_adaptive_state(record: Record, model: Model, embedding_module: torch.nn.Module | None) -> AdaptiveState:
    """Return the state of a validated `record`, which was stored with `model`."""
    budget = record["budget"]
    worst_instances = tuple(record.get("members", ()))
    field_units = tuple(budget["field_units"])
    estimate = None
    if model.windows and record.get("estimate"):
        estimate = _decode_estimate(
            record["estimate"], ErrorEstimate.create_initial(model, worst_instances, field_units)
        )
    return AdaptiveState(
        model,
        ErrorBudget(budget["aim"], budget["times"], budget["weights"], field_units),
        window_length=record["pace"]["length"],
        growth_limit=record["pace"].get("growth_limit", MAX_LENGTH_GROWTH),
        error_gain=record["pace"]["gain"],
        linear_gain=record["pace"].get("linear_gain", INITIAL_LINEAR_GAIN),
        pass_index=record["sweep"],
        planned_windows=tuple(decode_window(item, model.problem, {}, embedding_module) for item in record["plan"]),
        estimate=estimate,
        worst_instances=worst_instances,
        failed_check_errors=tuple(record.get("failed_checks", ())),
    )


def _encode_estimate(estimate: ErrorEstimate) -> Record:
    records = [_encode_error(instance.error) for instance in estimate.instances]
    return {"each": records} if estimate.model.problem.parameter_ranges else records[0]


def _decode_estimate(record: Record, zero_estimate: ErrorEstimate) -> ErrorEstimate:
    pairs = zip(zero_estimate.instances, record.get("each", [record]), strict=True)
    instances = tuple(replace(instance, error=_decode_error(stored, instance.error)) for instance, stored in pairs)
    return replace(zero_estimate, instances=instances)


def _encode_error(error: PropagatedError) -> Record:
    return {
        "edges": [axis_mesh.edges.tolist() for axis_mesh in error.mesh.axis_meshes],
        "error": torch.tensor(error.final_error),
        "shares": [
            (item.t0, item.t1, item.local_rms, item.final_local_rms, item.amplification) for item in error.contributions
        ],
        "times": error.times,
        "rms_errors": np.array(error.rms_errors).tolist(),
        "solution_square_integrals": error.solution_square_integral.tolist(),
        "solution_range": error.solution_range.tolist(),
        "regularization_square_integrals": error.regularization_square_integral.tolist(),
        "weighted_final_error": error.weighted_final_error,
    }


def _decode_error(record: Record, zero_error: PropagatedError) -> PropagatedError:
    meshes_and_edges = zip(zero_error.mesh.axis_meshes, record["edges"], strict=True)
    return replace(
        zero_error,
        mesh=Mesh(tuple(replace(axis_mesh, edges=np.array(edges)) for axis_mesh, edges in meshes_and_edges)),
        final_error=record["error"].cpu().numpy(),
        contributions=tuple(
            ErrorContribution(t0=t0, t1=t1, local_rms=local_rms, final_local_rms=final_rms, amplification=amplification)
            for t0, t1, local_rms, final_rms, amplification in record["shares"]
        ),
        times=tuple(record["times"]),
        rms_errors=tuple(np.array(record["rms_errors"], float)),
        solution_square_integral=np.array(record["solution_square_integrals"], float),
        solution_range=np.array(record["solution_range"], float),
        regularization_square_integral=np.array(record["regularization_square_integrals"], float),
        weighted_final_error=record["weighted_final_error"],
    )
