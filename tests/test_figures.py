"""The panels, the colours and the options of figures, for one field and for several."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

import stfe
from stfe.explorers import explore
from stfe.visualization.style import choose_field_colours

FORMULAS = {"c": "exp(-t)*cos(pi*x)", "eta": "x*t"}


def build_system(axes="x", constants=None):
    rhs, domain = {"c": "laplace(c)", "eta": "c"}, dict.fromkeys(axes, (0, 1))
    problem = stfe.Problem(rhs, domain, "neumann", {"c": 0, "eta": 0}, 1, constants or {}, {"total": "c + eta"})
    return stfe.Exact(problem, FORMULAS)


def list_images(figure):
    return [image for ax in figure.axes for image in ax.images]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([-0.5, 1], ("RdBu_r", -1, 1)),
        ([0, 1], ("viridis", 0, 1)),
        ([-1e-4, 1], ("viridis", -1e-4, 1)),
        ([-3, -2, np.nan, np.inf], ("viridis", -3, -2)),
        ([0, 0], ("viridis", 0, 1)),
    ],
)
def test_colours_diverge_only_for_a_change_of_sign(values, expected):
    assert tuple(choose_field_colours(np.array(values, float)).values()) == expected


@pytest.mark.parametrize(("axes", "times"), [("x", None), ("xy", 1), ("xyz", [0.5, 1])])
def test_plot_shows_each_field_on_its_own_scale(axes, times):
    time_count = np.size(times)
    images = list_images(stfe.plot(build_system(axes), FORMULAS, times, resolution=9))
    assert len(images) == 6 * time_count
    assert [image.get_cmap().name for image in images[::time_count]] == [
        *["RdBu_r"] * 2,
        "magma",
        *["viridis"] * 2,
        "magma",
    ]
    assert images[3 * time_count].get_clim() == (0, 1)
    assert images[0].get_array().shape == (9, 9)


def test_profiles_show_a_definition_within_the_limits():
    (ax,) = stfe.plot(build_system(), times=1, field="total", limits=(-2, 3)).axes
    x, values = ax.lines[0].get_data()
    assert values == pytest.approx(np.cos(np.pi * x) / np.e + x)
    assert (ax.get_ylabel(), ax.get_ylim()) == ("total", (-2, 3))


def test_plot_draws_in_the_given_axes():
    figure, axes = plt.subplots(2)
    assert stfe.plot(build_system(), ax=axes, cmap={"eta": "gray"}, limits={"eta": (0, 5)}) is figure
    assert [ax.get_title() for ax in axes] == ["c", "eta"]
    assert [(ax.images[0].get_cmap().name, ax.images[0].get_clim()) for ax in axes] == [
        ("RdBu_r", (-1, 1)),
        ("gray", (0, 5)),
    ]


def test_resolution_of_a_plane_is_not_limited_by_the_size_of_the_volume():
    (image,) = list_images(stfe.plot(build_system("xyz"), times=1, field="c", resolution=1000))
    assert image.get_array().shape == (1000, 1000)


def test_plot_follows_rcparams():
    with plt.rc_context({"figure.dpi": 150, "figure.figsize": (5, 2), "image.cmap": "cividis"}):
        figure = stfe.plot(build_system(), field="eta")
    assert (figure.dpi, *figure.get_size_inches(), list_images(figure)[0].get_cmap().name) == (150, 5, 2, "cividis")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"field": "u"}, "field must name a field or a definition: c, eta, total"),
        ({"cmap": "grean"}, "cmap must be"),
        ({"limits": (1, 0)}, "lower < upper"),
        ({"limits": 1}, "must be a pair"),
        ({"limits": {"u": (0, 1)}}, "limits has the keys u"),
        ({"resolution": 1.5}, "resolution must be"),
        ({"ax": "left"}, "ax must be"),
        ({"ax": []}, "ax has 0 Axes, and the figure has 2"),
    ],
)
def test_invalid_option_is_rejected_with_its_cause(options, message):
    with pytest.raises(ValueError, match=message):
        stfe.plot(build_system(), **options)


def test_animation_updates_the_profile_of_each_field(tmp_path):
    animation = stfe.animate(build_system(), frames=2)
    animation.save(tmp_path / "fields.gif", writer="pillow")
    (x, c), (_, eta) = (ax.lines[0].get_data() for ax in animation._fig.axes)
    assert (c, eta) == (pytest.approx(np.cos(np.pi * x) / np.e), pytest.approx(x))


@pytest.mark.parametrize("constants", [{}, {"field": (1, 2)}])
def test_selector_switches_between_fields_and_definitions(constants):
    solution = build_system(constants=constants)
    selector, *_, image = explore(solution).children
    assert [label for label, _ in selector.options] == ["all fields", "c", "eta", "total"]
    initial_image = bytes(image.value)
    selector.value = "total"
    assert initial_image != bytes(image.value) == bytes(explore(solution, field="total").children[-1].value)
