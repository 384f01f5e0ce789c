"""Static figures of solutions and reference solutions, in 1D, 2D and 3D."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
lazy from skimage.measure import marching_cubes  # optional: only isosurfaces need it

from .interop.module_error import ModuleError
from .solution import Solution
from .spectral.error_measures import Truth, TruthOrData, compute_error_curve, evaluate_truth, to_reference_field
from .spectral.field import Field, require_field
from .spectral.labelled_arrays import build_open_grid
from .util.arrays import Array
from .visualization.images import (
    REFERENCE_CURVE_STYLE,
    STACKED_PROFILE_HEIGHT,
    create_layer_panels,
    draw_image,
    draw_plane,
    evaluate_layers,
    get_curve_style,
)
from .visualization.options import DEFAULT_OPTIONS, ColourMaps, Limits, PlotOptions
from .visualization.style import compute_finite_range, create_panels, has_sign_change

MAX_PANEL_COUNT = 24
DEFAULT_SNAPSHOT_COUNT = 5
ESTIMATE_TIME_COUNT = 401


def plot(
    solution: Field,
    truth: Truth | None = None,
    times: ArrayLike | None = None,
    *,
    field: str | None = None,
    ax: Any = None,
    cmap: ColourMaps = None,
    limits: Limits = None,
    resolution: int | None = None,
) -> Figure:
    """Plot each field: over space and time in 1D, as snapshots in 2D, and as snapshots of the middle plane in 3D.

    Args:
        solution: A solution or reference. For a parametric one, first select an instance with `.at(...)`.
        truth: A reference solution, an exact formula, or a dict of formulas by field name. It is shown too, and except
            in profiles so is the absolute error.
        times: From 1 to 24 times. In 1D they select profiles against x. In 2D and 3D the default is 5 equally spaced
            times from 0 to `solution.t_reached`.
        field: The name of the only field or definition to show.
        ax: Matplotlib axes to draw in instead of a new figure: an `Axes`, or an array with one for each panel.
        cmap: A Matplotlib colour map or its name, or a dict of them by field name. The default is diverging for a field
            that changes sign, and otherwise that of rcParams.
        limits: The range (lower, upper) of the colours, or of the vertical axis of a profile; or a dict of ranges by
            field name. The default fits each field.
        resolution: The number of points along each axis of a panel. The default is 201 in 1D, 101 in 2D and 33 in 3D.

    Returns:
        The Matplotlib figure.

    Raises:
        ValueError: If an argument is invalid.
    """
    require_field(solution)
    options = PlotOptions(field, cmap, limits, resolution)
    options.select_names(solution)
    reference = None if truth is None else to_reference_field(solution, truth, field)
    if times is not None and not 1 <= np.size(times) <= MAX_PANEL_COUNT:
        raise ValueError(f"times must have 1 to {MAX_PANEL_COUNT} values, one for each panel; got {np.size(times)}.")
    if solution.problem.dim == 1 and times is not None:
        return profiles({"network": solution}, reference, times, options=options, ax=ax)
    if solution.problem.dim == 1:
        x = options.build_grid(solution)["x"]
        t = np.linspace(0, solution.t_reached, len(x))
        layers = evaluate_layers(solution, reference, {"t": t, "x": x[:, None]}, options)
        figure, panels = create_layer_panels(layers, (3.6, 2.9), ax)
        for panel, (label, values, colours) in panels:
            panel.figure.colorbar(draw_image(panel, t, x, values, colours, aspect="auto"), ax=panel)
            panel.set(xlabel="t", ylabel="x", title=label)
        return figure
    if times is None:
        times = np.linspace(0, solution.t_reached, DEFAULT_SNAPSHOT_COUNT)
    return snapshots(solution, reference, times, options=options, ax=ax)


def plot_estimate(solution: Solution | ModuleError, truth: TruthOrData | None = None, *, ax: Any = None) -> Figure:
    """Plot the estimated relative rms error against time, with the tolerance if the solution has one.

    Args:
        solution: A result of `stfe.solve` or of `stfe.estimate_error`.
        truth: As for `stfe.error`. It adds the true error: for several fields, the largest at each time.
        ax: The Matplotlib `Axes` to draw in instead of a new figure.

    Returns:
        The Matplotlib figure.

    Raises:
        ValueError: If `solution` has no error estimate, or `truth` is invalid.
    """
    if not isinstance(solution, Solution | ModuleError) or not solution.error_curve[0]:
        raise ValueError(
            "solution must be a result of stfe.solve with an error estimate, or of stfe.estimate_error; "
            f"got {solution!r:.60}."
        )
    series: dict[str, tuple[ArrayLike, ArrayLike]] = {**compute_error_curves(solution, truth)}
    if isinstance(solution, Solution) and (tol := solution.settings["tol"]):
        series["tol, for the rms over time"] = (0, solution.t_reached), (tol, tol)
    return curves({"Error against time": series}, "t", "relative rms error", log=True, wide="true", ax=ax)


def compute_error_curves(solution: Solution | ModuleError, truth: TruthOrData | None) -> dict[str, tuple[Array, Array]]:
    """Return (times, relative rms errors) for t > 0, under the key "estimated" and, given `truth`, "true"."""
    field = solution.approximation if isinstance(solution, ModuleError) else solution
    times = np.linspace(0, field.t_reached, ESTIMATE_TIME_COUNT)[1:]
    series = {"estimated": (times, solution.estimate_at(times))}
    if truth is not None:
        true_error_times, errors = compute_error_curve(field, truth)
        is_later = true_error_times > 0
        series = {"true": (true_error_times[is_later], errors[is_later])} | series
    return series


def snapshots(
    solution: Field,
    truth: Field | None,
    times: ArrayLike,
    z: float | None = None,
    *,
    options: PlotOptions = DEFAULT_OPTIONS,
    ax: Any = None,
) -> Figure:
    """Plot 2D fields, or one plane of 3D fields, with one row for each field and one column for each time.

    Args:
        solution: The fields to show.
        truth: A reference, which adds a row for each of its fields and one for the absolute error; or None.
        times: The times to show. For a single time, these rows are arranged side by side.
        z: The plane of a 3D field. The default is the middle plane.
        options: The selection of a field, the colours and the resolution.
        ax: Existing axes, one for each panel.

    Returns:
        The Matplotlib figure.
    """
    grid = options.build_grid(solution)
    t = np.ravel(times)
    x, y = grid["x"], grid["y"]
    z_coordinate = {"z": np.median(grid["z"]) if z is None else z} if "z" in grid else {}
    layers = evaluate_layers(solution, truth, {"t": t[:, None, None], "x": x, "y": y[:, None], **z_coordinate}, options)
    is_single_time = len(t) == 1
    if is_single_time:
        figure, panels = create_layer_panels(layers, (3.5, 2.9), ax)
        rows = [([panel], layer) for panel, layer in panels]
    else:
        flat_layers = [layer for row in layers.values() for layer in row]
        figure, axes = create_panels(len(flat_layers), len(t), (1.6, 1.6), ax, sharex=True, sharey=True)
        rows = list(zip(axes.tolist(), flat_layers, strict=True))
    plane_label = f"z = {z_coordinate['z']:.3g}" if z_coordinate else ""
    title_suffix = f", {plane_label}" if plane_label and ax is not None else ""
    for row, (label, values, colours) in rows:
        title_prefix = f"{label}, " if is_single_time else ""
        for index, (panel, time) in enumerate(zip(row, t, strict=True)):
            image = draw_plane(panel, x, y, values[index], colours)
            panel.set(title=f"{title_prefix}t = {time:.4g}{title_suffix}", xlabel="x", ylabel="y")
            if ax is None and not is_single_time:
                panel.label_outer()
        row[0].figure.colorbar(image, ax=row, label=None if is_single_time else label, aspect=12)
    if ax is None:
        figure.set_layout_engine("compressed")
        if plane_label:
            figure.supxlabel(f"in the plane {plane_label}", fontsize="medium")
    return figure


def profiles(
    fields: Mapping[str, Field],
    truth: Field | None,
    times: ArrayLike,
    *,
    options: PlotOptions = DEFAULT_OPTIONS,
    ax: Any = None,
) -> Figure:
    """Plot 1D solutions against x, with one row for each field and one column for each time.

    Args:
        fields: The solutions to compare, by legend label.
        truth: A reference, which is drawn in grey behind them; or None.
        times: The times to show.
        options: The selection of a field, the limits and the resolution.
        ax: Existing axes, one for each panel.

    Returns:
        The Matplotlib figure.
    """
    first = next(iter(fields.values()))
    names, x, t = options.select_names(first), options.build_grid(first)["x"], np.ravel(times)
    coordinates = {"x": x, "t": t[:, None]}
    series = [] if truth is None else [("reference", truth, REFERENCE_CURVE_STYLE)]
    series += [(label, solution, get_curve_style()) for label, solution in fields.items()]
    series_values = [evaluate_truth(first, solution, names, coordinates) for _, solution, _ in series]
    width, height = (2.8, 2.7) if len(t) > 1 else (6, 3)
    panel_size = width, height if len(names) == 1 else STACKED_PROFILE_HEIGHT
    figure, axes = create_panels(len(names), len(t), panel_size, ax, sharex=True, sharey="row")
    for row, column in np.ndindex(axes.shape):
        panel = axes[row, column]
        for (label, _, style), values in zip(series, series_values, strict=True):
            panel.plot(x, values[row][column], label=label, **style)
        panel.set(title=f"t = {t[column]:.4g}", xlabel="x", ylabel=first.label_prefix + names[row])
        if (limits := options.get_limits(names[row])) is not None:
            panel.set_ylim(*limits)
        if ax is None:
            panel.label_outer()
    if len(series) > 1 and ax is None:
        figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    elif len(series) > 1:
        axes[0, 0].legend()
    return figure


def isosurfaces(
    solution: Field, times: ArrayLike, level: float | None = None, *, options: PlotOptions = DEFAULT_OPTIONS
) -> Figure:
    """Plot an isosurface of 3D fields, with one row for each field and one column for each time.

    This requires scikit-image.

    Args:
        solution: The fields to show.
        times: The times to show.
        level: The value on the surface. A panel is empty if its field does not cross it. The default is 0 for a field
            that changes sign at t = 0 and the `times`, and otherwise the middle of its range at those times.
        options: The selection of a field, and the resolution.

    Returns:
        The Matplotlib figure.
    """
    names, t = options.select_names(solution), np.ravel(times)
    bounds = np.array(solution.problem.geometry.bounds)
    fields = solution.evaluate_formulas(names, build_open_grid({"t": np.r_[0, t], **options.build_grid(solution)}))
    panel_size = (2, 2.1) if len(t) > 1 else (4, 4)
    figure, axes = create_panels(len(names), len(t), panel_size, subplot_kw={"projection": "3d"})
    for row, name, volumes in zip(axes, names, fields, strict=True):
        minimum, maximum = compute_finite_range(volumes)
        default_level = 0.0 if has_sign_change(minimum, maximum) else (minimum + maximum) / 2
        field_level = default_level if level is None else level
        for index, (ax, time) in enumerate(zip(row, t, strict=True), 1):
            u = volumes[index]
            has_surface = u.min() < field_level < u.max()
            if has_surface:
                vertices, faces, *_ = marching_cubes(u, field_level, spacing=np.diff(bounds).ravel() / (len(u) - 1))
                ax.plot_trisurf(*(vertices + bounds[:, 0]).T, triangles=faces, color="tab:red", linewidth=0)
            title = f"{name} = {field_level:.3g}, t = {time:.4g}" + ("" if has_surface else ": none")
            ax.set(title=title, box_aspect=(1, 1, 1))
            for axis, interval in solution.problem.domain.items():
                getattr(ax, f"set_{axis}label")(axis, labelpad=-12)
                ax.set(**{f"{axis}lim": interval, f"{axis}ticks": interval})
            ax.tick_params(pad=-3, labelsize=8)
    return figure


def curves(
    charts: Mapping[str, Mapping[str, tuple[ArrayLike, ArrayLike]]],
    xlabel: str | Sequence[str],
    ylabel: str,
    log: bool,
    wide: str = "reference",
    ax: Any = None,
) -> Figure:
    """Plot labelled curves in one row of panels.

    Args:
        charts: For each panel title, the pair (x, y) of each curve by legend label.
        xlabel: The label of the horizontal axis: one for all panels, or one for each.
        ylabel: The label of the vertical axis.
        log: Whether the vertical axis is logarithmic.
        wide: The label of the reference curve, which is drawn as a wide grey line behind the others.
        ax: Existing axes, one for each panel.

    Returns:
        The Matplotlib figure.
    """
    figure, axes = create_panels(1, len(charts), (4.8, 3.1), ax)
    xlabels = [xlabel] * len(charts) if isinstance(xlabel, str) else xlabel
    for panel, (title, series), panel_xlabel in zip(axes[0], charts.items(), xlabels, strict=True):
        for label, (x, y) in series.items():
            style = REFERENCE_CURVE_STYLE if label == wide else get_curve_style()
            panel.plot(x, y, label=label, **style)
        panel.set(title=title, xlabel=panel_xlabel, ylabel=ylabel, yscale="log" if log else "linear")
        panel.grid(alpha=0.3)
        panel.legend(fontsize="small")
    return figure
