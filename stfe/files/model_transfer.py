"""The transfer of a trained model to the problem that `solve` resumes it on, and the checks that this is valid."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ..lifting.parameter_inputs import ParameterSlice
from ..pde.problem import Problem
from ..pinn.model import Model
from ..recipes import USER_DEFINED_COMPONENTS, Paper, Precise
from .fingerprints import compute_fingerprints
from .model_records import Record, decode_model, encode_model

MAX_VALUE_LENGTH = 60  # of a value in an error message, in characters
WINDOW_LENGTH_TOLERANCE = 1e-9  # relative; it allows for rounding error


def require_same_problem(model: Model, problem: Problem) -> None:
    """Raise ValueError, naming what differs, unless `problem` is that of `model`, with a t_end that is not earlier."""
    if isinstance(model, ParameterSlice):
        raise ValueError(
            "resume_from is one instance of a parametric solution. Resume the parametric solution, "
            "and select the instance from the result."
        )
    earlier = model.problem
    ignored = {"t_end": None}
    differences = _list_differences(earlier.to_dict() | ignored, problem.to_dict() | ignored)
    orders = [", ".join((*item.field_names, *item.parameter_ranges)) for item in (earlier, problem)]
    if not differences and orders[0] != orders[1]:
        differences = [f"the order of the fields and parameter ranges was {orders[0]}, and is {orders[1]}"]
    if differences:
        raise ValueError(
            f"resume_from solves a different problem: {'; '.join(differences)}. Only t_end and tol can change. "
            "Use dataclasses.replace(solution.problem, t_end=...), or omit resume_from."
        )
    if problem.t_end < model.t_reached:
        raise ValueError(
            f"resume_from reaches t = {model.t_reached!r}, beyond t_end={problem.t_end!r}. "
            "Increase t_end, or evaluate that solution itself."
        )


def restore_recipe(settings: Record, model: Model, t_end: float) -> Paper | Precise:
    """Return the recipe of `model`, from its `settings`. A fixed budget gets as many windows as reach `t_end`.

    Raises:
        ValueError: If the recipe has a user-defined component, whose code the settings do not contain.
    """
    if components := [name for name in USER_DEFINED_COMPONENTS if name in settings["recipe"]]:
        raise ValueError(f"The recipe of resume_from has user-defined {components[0]}. Pass it again as recipe=...")
    recipe = _decode_plain_settings(settings["recipe"])
    if settings["tol"] is not None:
        return recipe
    return replace(recipe, windows=max(round(t_end / model.windows[0].length), 1))


def require_compatible_recipe(settings: Record, model: Model, recipe: Paper | Precise, t_end: float) -> None:
    """Raise ValueError, naming what differs, unless `recipe` can continue `model`, which has `settings`, to `t_end`."""
    stored = settings["recipe"]
    earlier = _decode_plain_settings(stored)
    if type(earlier) is not type(recipe):
        raise ValueError(
            f"resume_from was trained by stfe.{stored['name']}, so stfe.{type(recipe).__name__} cannot continue it. "
            "Omit recipe, or omit resume_from."
        )
    has_fixed_budget = isinstance(recipe, Paper) or recipe.steps is not None
    if has_fixed_budget and settings["tol"] is not None:
        raise ValueError("resume_from was solved to a tolerance, so a fixed budget cannot continue it. Omit recipe.")

    ignored_names = ["version", "windows", *([] if has_fixed_budget else ["steps"])]
    if stored["version"] != recipe.VERSION:  # training continues with the stored networks
        ignored_names += ["width", "rbfs"]
    ignored = dict.fromkeys(ignored_names)
    expected = recipe.to_dict() | {"activation": recipe.activation} | compute_fingerprints(model.problem, recipe)
    if differences := _list_differences(
        earlier.to_dict() | {"activation": earlier.activation} | stored | ignored, expected | ignored
    ):
        raise ValueError(
            f"resume_from was trained with a different recipe: {'; '.join(differences)}. "
            "Pass the same recipe, or omit resume_from."
        )

    length, window_count = model.windows[0].length, recipe.windows or 1
    if has_fixed_budget and not math.isclose(window_count * length, t_end, rel_tol=WINDOW_LENGTH_TOLERANCE):
        raise ValueError(
            f"A fixed budget continues in windows of the same length, {length:g}, so t_end must be that times "
            f"windows; got t_end={t_end:g} and windows={window_count}."
        )


def transfer_model(model: Model, problem: Problem, recipe: Paper | Precise, device: torch.device) -> Model:
    """Return the function that `model` represents as a model of `problem`, with its tensors on `device`."""
    record = _move_tensors(encode_model(model), device) | {"problem": problem.to_dict()}
    return decode_model(record, recipe.features)


def move_model(model: Model, device: torch.device) -> Model:
    """Return a copy of `model` with its tensors on `device`."""
    embedding = model.windows[0].network.custom_embedding
    return decode_model(_move_tensors(encode_model(model), device), embedding.module if embedding else None)


def _move_tensors(value: Any, device: torch.device) -> Any:
    """Return a copy of the nested record `value` with its tensors on `device`."""
    if isinstance(value, dict):
        return {key: _move_tensors(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_move_tensors(item, device) for item in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value


def _decode_plain_settings(record: Record) -> Paper | Precise:
    """Return the recipe of `record`, without its user-defined components."""
    recipe_class = Paper if record["name"] == "Paper" else Precise
    return recipe_class(**{item.name: record[item.name] for item in recipe_class.settings() if item.name in record})


def _list_differences(earlier: Mapping[str, Any], later: Mapping[str, Any], parent: str = "") -> list[str]:
    """Return a phrase for each entry that differs between two nested dicts, with both values if they are short."""
    differences = []
    for key in {**earlier, **later}:
        label = f"{parent}[{key!r}]" if parent else key
        values = earlier.get(key), later.get(key)
        if isinstance(values[0], dict) and isinstance(values[1], dict):
            differences += _list_differences(values[0], values[1], label)
        elif values[0] != values[1]:
            texts = ["not given" if value is None else repr(value) for value in values]
            is_short = all(len(text) <= MAX_VALUE_LENGTH for text in texts)
            differences.append(f"{label} was {texts[0]}, and is {texts[1]}" if is_short else f"{label} differs")
    return differences
