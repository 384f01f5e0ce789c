"""`load`, which reads a saved solution or a checkpoint."""

from typing import Any

import torch

from .files import storage
from .files.checkpoint import decode_checkpoint
from .files.model_records import decode_model
from .solution import Solution
from .util.devices import choose_device
from .util.exceptions import FileMismatchError


def load(
    path: storage.PathLike, device: str | torch.device = "auto", features: torch.nn.Module | None = None
) -> Solution:
    """Read a file that `Solution.save` wrote, or the best solution in a checkpoint of `solve`.

    Args:
        path: The path of the file.
        device: "cpu", "cuda" or "cuda:N", whichever device wrote the file. "auto" selects the CPU.
        features: The recipe's `features` module, if it had one. A file contains its parameters, but no code.

    Returns:
        The solution. That of a checkpoint may end before `t_end`.

    Raises:
        ValueError: If the file is damaged, has a newer format, does not match `features`, or is a checkpoint without
            a trained window.
        OSError: If the file cannot be read.
    """
    target_device = choose_device(device)

    def build_checkpoint_candidates(record: dict[str, Any]) -> list[Solution]:
        """Return the best completed pass, and the latest pass unless it ends earlier."""
        checkpoint = decode_checkpoint(record, features)
        models = [checkpoint.best.model] if checkpoint.best else []
        # A checkpoint is written before the pass that it completes is compared with the best one.
        if checkpoint.model.windows and all(checkpoint.model.t_reached >= best.t_reached for best in models):
            models.append(checkpoint.model)
        if not models:
            raise FileMismatchError(f"{path} is a checkpoint without a trained window. Resume the solve from it.")
        provenance: dict[str, Any] = {"history": checkpoint.history, "seconds": checkpoint.seconds}
        return [
            Solution(model, checkpoint.settings, target_device, hardware="unrecorded hardware", **provenance)
            for model in models
        ]

    builders = {
        "solution": lambda record: [decode_solution(record, target_device, features)],
        "checkpoint": build_checkpoint_candidates,
    }
    candidates = storage.read_record_of_any_kind(path, builders, target_device)
    if len(candidates) == 1:
        return candidates[0]  # without computing its estimate
    return min(candidates, key=lambda solution: solution.error_estimate)


def decode_solution(record: dict[str, Any], device: torch.device, features: torch.nn.Module | None = None) -> Solution:
    """Return the solution of a validated `record` from `Solution.encode`, whose tensors are on `device`."""
    return Solution(
        decode_model(record["model"], features),
        record["settings"],
        device,
        error_estimate=record["error_estimate"],
        error_curve=record["error_curve"],
        history=record["history"],
        seconds=record["seconds"],
        hardware=record["hardware"],
    )
