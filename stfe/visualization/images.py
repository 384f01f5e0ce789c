"""The panels that figures and animations share: for each field the solution, the reference and the error."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from ..spectral.error_measures import evaluate_truth
from ..spectral.field import Field
from ..util.arrays import Array
from .options import PlotOptions
from .style import choose_error_colours, create_panels, get_style_setting

# A wide grey line behind the curves that should match it.
REFERENCE_CURVE_STYLE: dict[str, Any] = {"color": "0.75", "linewidth": 4, "zorder": 1}
TRUE_SCALE_ASPECT_RANGE = 0.3, 3  # a plane whose width / height is outside this range is stretched to fill its panel
MAX_FIELDS_PER_ROW = 4
STACKED_PROFILE_HEIGHT = 2.0  # inches, of a profile in a figure with a row for each field


class Layer(NamedTuple):
    """The `values` of one image or curve, with its `label` and its `imshow` options."""

    label: str
    values: Array
    colours: dict[str, Any]


def evaluate_layers(
    solution: Field, truth: Field | None, coordinates: Mapping[str, Any], options: PlotOptions
) -> dict[str, list[Layer]]:
    """Return the layers at `coordinates` for each field or definition that `options` selects.

    They are its values alone, or with `truth` the prediction, the reference and the absolute error.
    """
    names = options.select_names(solution)
    predictions = dict(zip(names, solution.evaluate_formulas(names, coordinates), strict=True))
    if truth is None:
        prefix = solution.label_prefix
        return {name: [Layer(prefix + name, u, options.choose_colours(name, u))] for name, u in predictions.items()}
    layers = {}
    for (name, u), reference in zip(
        predictions.items(), evaluate_truth(solution, truth, names, coordinates), strict=True
    ):
        prefix = "" if solution.problem.field_names == names == ("u",) else f"{name}, "
        colours = options.choose_colours(name, np.stack([u, reference]))
        error = np.abs(u - reference)
        layers[name] = [
            Layer(prefix + "prediction", u, colours),
            Layer(prefix + "reference", reference, colours),
            Layer(prefix + "|error|", error, choose_error_colours(error)),
        ]
    return layers


def create_layer_panels(
    layers: Mapping[str, Sequence[Layer]], panel_size: tuple[float, float], ax: Any = None
) -> tuple[Figure, list[tuple[Any, Layer]]]:
    """Return a figure, and each layer with its axes. A field with several layers has its own row.

    `panel_size` and `ax` are as for `create_panels`.
    """
    flat_layers = [layer for row in layers.values() for layer in row]
    count = len(flat_layers)
    row_count = len(layers) if count > len(layers) else math.ceil(count / MAX_FIELDS_PER_ROW)
    if ax is not None:
        row_count = 1
    figure, axes = create_panels(row_count, math.ceil(count / row_count), panel_size, ax)
    for unused_axes in axes.flat[count:]:
        unused_axes.remove()
    return figure, list(zip(axes.flat[:count], flat_layers, strict=True))


def get_curve_style() -> dict[str, Any]:
    """Return the line options of a curve other than the reference."""
    return {"linewidth": get_style_setting("lines.linewidth")}


def draw_plane(ax: Any, x: Array, y: Array, values: Array, colours: dict[str, Any]) -> Any:
    """Draw `values` [y, x], to scale unless the plane is very elongated, and return the image."""
    min_ratio, max_ratio = TRUE_SCALE_ASPECT_RANGE
    aspect = "equal" if min_ratio < np.ptp(x) / np.ptp(y) < max_ratio else "auto"
    return draw_image(ax, x, y, values, colours, aspect)


def draw_image(ax: Any, horizontal: Array, vertical: Array, values: Array, colours: dict[str, Any], aspect: str) -> Any:
    """Draw `values` [vertical, horizontal] on uniformly spaced coordinates, and return the image."""
    extent = horizontal[0], horizontal[-1], vertical[0], vertical[-1]
    interpolation = get_style_setting("image.interpolation")
    return ax.imshow(values, origin="lower", extent=extent, aspect=aspect, interpolation=interpolation, **colours)
