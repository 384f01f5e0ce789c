"""Conversion between models and their stored records.

The keys here are the file format. They are literals, so that renaming an attribute cannot change a file. The format
also fixes the order within `theta`, the order of the input features, and the order of the basis of a series. The
unknowns are in the order of `Operator`, which follows from that of the keys of `rhs`.
"""

from collections.abc import Mapping
from typing import Any

import torch

from ..analysis.data_jumps import DataJump
from ..analysis.problem_analysis import get_analysis
from ..lifting.auxiliary import AuxiliaryLifting, add_auxiliary_liftings
from ..lifting.corner_inputs import CornerInputs
from ..lifting.correctors import Corrector
from ..lifting.heat_series import HeatSeries
from ..lifting.interface_inputs import build_interface_inputs
from ..lifting.jump_response import JumpInputs, JumpResponse
from ..lifting.parameter_inputs import ParameterInputs, ParameterSlice
from ..lifting.parametric import ParametricHeatSeries, build_interpolation_problems
from ..lifting.smoothing import SmoothedFeatures, split_smoothed_features
from ..pde.front_profile import FrontProfile
from ..pde.problem import Problem
from ..pinn.extensions.coordinate_encodings import CoordinateEncoding
from ..pinn.extensions.custom_embedding import CustomEmbedding
from ..pinn.extensions.linearized_network import LinearizedNetwork
from ..pinn.model import Model
from ..pinn.network import Network
from ..pinn.window import InputFeature, Lifting, Window
from ..symbolic.activations import DEFAULT_ACTIVATION

type Record = dict[str, Any]


def encode_model(model: Model) -> Record:
    """Return `model` as nested plain data and tensors."""
    if isinstance(model, ParameterSlice):
        return encode_model(model.parametric_model) | {"member": model.parameter_values}
    unknowns = range(model.problem.operator.unknown_count)
    return {
        "problem": model.problem.to_dict(),
        "liftings": [_encode_lifting(model.liftings.get(unknown)) for unknown in unknowns],
        "windows": [encode_window(window) for window in model.windows],
    }


def decode_model(record: Record, embedding_module: torch.nn.Module | None) -> Model:
    """Return the model of a validated `record`. `embedding_module` supplies the code of a custom embedding."""
    problem = Problem(**record["problem"])
    liftings = {
        field: _decode_lifting(lifting, problem, field) for field, lifting in enumerate(record["liftings"]) if lifting
    }
    windows = tuple(decode_window(window, problem, liftings, embedding_module) for window in record["windows"])
    for window in windows:
        network = window.network
        coordinate_count = network.spatial_input_count + 1  # including time
        state_count = network.output_count if window.uses_initial_feature else 0
        feature_count = sum(feature.count for features in window.input_features for feature in features)
        if coordinate_count + state_count + feature_count != network.input_count:
            raise ValueError("the input features of a window do not match its network")
    model = Model(problem, add_auxiliary_liftings(problem, liftings), windows)
    return ParameterSlice.from_model(model, record["member"]) if "member" in record else model


def encode_window(window: Window) -> Record:
    """Return the record of `window`. Its `ParameterInputs` and `InterfaceInputs` follow from the problem."""
    return {
        "t0": window.t0,
        "t1": window.t1,
        "charts": [
            {"kind": encoding.kind, "lower": encoding.lower, "upper": encoding.upper} for encoding in window.encodings
        ],
        "network": _encode_network(window.network),
        "theta": window.theta,
        "hard_start": window.hard_start,
        "centres": window.centres,
        "scales": window.scales,
        "onset": window.time_exponent,
        "initial_feature": window.uses_initial_feature,
        "input_features": [
            _encode_field_features(features, window.jump_responses.get(field))
            for field, features in enumerate(window.input_features)
        ],
    } | ({"front_profile": list(window.front_profile)} if window.front_profile else {})


def decode_window(
    record: Record, problem: Problem, liftings: Mapping[int, Lifting], embedding_module: torch.nn.Module | None
) -> Window:
    """Return the window of a validated `record`, in a model of `problem` with the lifting functions `liftings`."""
    network = _decode_network(record["network"], embedding_module)
    if record["theta"].shape != (network.parameter_count,):
        raise ValueError("the parameters of a window do not match its network")

    jump_responses = {
        field: _decode_jump_response(features["jump_response"], problem.components[field], record["t0"])
        for field, features in enumerate(record["input_features"])
        if features.get("jump_response")
    }
    input_features = [
        _decode_field_features(features, problem.components[field], liftings.get(field), jump_responses.get(field))
        for field, features in enumerate(record["input_features"])
    ]
    input_features[-1] += build_interface_inputs(problem, bool(liftings), record["t0"])
    if problem.parameter_ranges:
        input_features[-1].append(ParameterInputs(len(problem.parameter_ranges)))

    return Window(
        t0=record["t0"],
        t1=record["t1"],
        encodings=tuple(CoordinateEncoding(item["kind"], item["lower"], item["upper"]) for item in record["charts"]),
        network=network,
        theta=record["theta"],
        hard_start=record["hard_start"],
        centres=tuple(record["centres"]),
        scales=tuple(record["scales"]),
        time_exponent=record.get("onset", 1.0),
        input_features=tuple(map(tuple, input_features)),
        uses_initial_feature=record["initial_feature"],
        jump_responses=jump_responses,
        front_profile=FrontProfile(*record["front_profile"]) if record.get("front_profile") else None,
    )


def _encode_field_features(features: tuple[InputFeature, ...], jump_response: Lifting | None) -> Record:
    smoothed, others = split_smoothed_features(features)
    record: Record = {
        "smoothed": smoothed and _encode_smoothed_features(smoothed),
        "corners": next((feature.corners for feature in others if isinstance(feature, CornerInputs)), ()),
        "correctors": [_encode_corrector(feature) for feature in others if isinstance(feature, Corrector)],
    }
    if isinstance(jump_response, JumpResponse):
        steady_state = jump_response.steady_state and _encode_corrector(jump_response.steady_state)
        record["jump_response"] = {"series": _encode_lifting(jump_response.series), "steady_state": steady_state}
    for feature in others:
        if isinstance(feature, JumpInputs):
            copies = feature.smoothed and _encode_smoothed_features(feature.smoothed)
            record["jump_inputs"] = {"count": feature.count, "smoothed": copies}
    return record


def _decode_field_features(
    record: Record, component: Problem, lifting: Lifting | None, jump_response: JumpResponse | None
) -> list[InputFeature]:
    features: list[InputFeature] = []
    if record["smoothed"]:
        features.append(_decode_smoothed_features(record["smoothed"], component, lifting))
    if corners := tuple((first, second) for first, second in record["corners"]):
        features.append(CornerInputs.from_corners(component, corners))
    features += map(_decode_corrector, record["correctors"])
    if inputs := record.get("jump_inputs"):
        if jump_response and inputs["smoothed"]:
            copies = _decode_smoothed_features(inputs["smoothed"], component, jump_response.series)
            features.append(JumpInputs(inputs["count"], jump_response.jump.t, copies))
        else:
            features.append(JumpInputs(inputs["count"]))
    return features


def _decode_jump_response(record: Record, component: Problem, t0: float) -> JumpResponse:
    jump = DataJump(component, t0)
    if not jump.exists:
        raise ValueError(f"a window has a jump response, but the data are continuous at t = {t0}")
    steady_state = record["steady_state"] and _decode_corrector(record["steady_state"])
    return JumpResponse(jump, _decode_lifting(record["series"], jump.problem, 0), steady_state)


def _encode_corrector(corrector: Corrector) -> Record:
    return {"edges": corrector.edges, "coefficients": corrector.coefficients}


def _decode_corrector(record: Record) -> Corrector:
    return Corrector(record["edges"], record["coefficients"])


def _encode_network(network: Network) -> Record:
    """Return the record of an architecture.

    "features" is the number of RBF outputs, "own" is a custom embedding, and "anchor" holds the parameters about which
    the network is linearized. The last two may be None. The default activation is omitted.
    """
    return {
        "spatial": network.spatial_input_count,
        "inputs": network.input_count,
        "rbfs": network.rbf_count,
        "features": network.rbf_output_count,
        "width": network.width,
        "depth": network.depth,
        "outputs": network.output_count,
        "own": network.custom_embedding and _encode_embedding(network.custom_embedding),
        "anchor": network.anchor if isinstance(network, LinearizedNetwork) else None,
    } | ({} if network.activation == DEFAULT_ACTIVATION else {"activation": network.activation})


def _encode_embedding(embedding: CustomEmbedding) -> Record:
    return {
        "name": type(embedding.module).__name__,
        "spatial": embedding.spatial_input_count,
        "state": embedding.state,
        "sample": embedding.sample_output,
    }


def _decode_network(record: Record, embedding_module: torch.nn.Module | None) -> Network:
    embedding = None
    if stored := record.get("own"):
        embedding = CustomEmbedding.restore(
            embedding_module, stored["name"], stored["spatial"], stored["state"], stored["sample"]
        )
    network = Network(
        spatial_input_count=record["spatial"],
        input_count=record["inputs"],
        rbf_count=record["rbfs"],
        rbf_output_count=record["features"],
        width=record["width"],
        depth=record["depth"],
        custom_embedding=embedding,
        output_count=record["outputs"],
        activation=record.get("activation", DEFAULT_ACTIVATION),
    )
    return network if record.get("anchor") is None else LinearizedNetwork.from_network(network, record["anchor"])


def _encode_lifting(lifting: Lifting | None) -> Record | None:
    if isinstance(lifting, AuxiliaryLifting):
        return None  # it follows from those of the fields
    if isinstance(lifting, ParametricHeatSeries):
        series = [_encode_series(series) for series in lifting.node_series]
        return {"counts": lifting.node_counts, "lifts": series, "error": lifting.truncation_error}
    assert isinstance(lifting, HeatSeries | None)
    return _encode_series(lifting) if lifting else None


def _decode_lifting(record: Record, problem: Problem, field: int) -> Lifting:
    if not problem.parameter_ranges:
        return _decode_series(record, problem.components[field])
    pairs = zip(record["lifts"], build_interpolation_problems(problem, record["counts"]), strict=True)
    node_series = [_decode_series(series, instance.components[field]) for series, instance in pairs]
    return ParametricHeatSeries(problem, record["counts"], node_series, record["error"], field)


def _encode_series(series: HeatSeries) -> Record:
    return {
        "diffusions": series.diffusivities,
        "coefficients": series.coefficients,
        "error": series.truncation_error,
        "negligible": series.amplitude_cutoff,
        "corners": series.singularities,
        "stepped_at": series.corner_jump_time,
    } | ({"hyperdiffusivities": series.hyperdiffusivities} if series.hyperdiffusivities else {})


def _decode_series(record: Record, problem: Problem) -> HeatSeries:
    return HeatSeries(
        problem,
        diffusivities=record["diffusions"],
        coefficients=record["coefficients"],
        truncation_error=record["error"],
        amplitude_cutoff=record.get("negligible", 0.0),
        singularities=record.get("corners", ()),
        corner_jump_time=record.get("stepped_at"),
        hyperdiffusivities=record.get("hyperdiffusivities", ()),
    )


def _encode_smoothed_features(smoothed: SmoothedFeatures) -> Record:
    return {
        "lift": None if smoothed.is_time_dependent else _encode_series(smoothed.series),
        "times": smoothed.times,
        "mixture": smoothed.whitening_matrix,
        "order": smoothed.time_exponent,
        "steepness": smoothed.squared_gradient and _encode_series(smoothed.squared_gradient),
    }


def _decode_smoothed_features(record: Record, problem: Problem, lifting: Lifting | None) -> SmoothedFeatures:
    series = _decode_series(record["lift"], problem) if record["lift"] else lifting
    assert isinstance(series, HeatSeries)
    squared_gradient = record["steepness"] and _decode_series(
        record["steepness"], get_analysis(problem).homogeneous_problem
    )
    return SmoothedFeatures(
        series,
        is_time_dependent=not record["lift"],
        times=tuple(record["times"]),
        whitening_matrix=record["mixture"],
        time_exponent=record["order"],
        squared_gradient=squared_gradient,
    )
