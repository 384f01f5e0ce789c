"""The network, its derivatives and initialization, and the Levenberg–Marquardt step, without training."""

from dataclasses import replace

import pytest
import torch

import stfe
from stfe.adaptive import architecture, initialization, levenberg_marquardt
from stfe.adaptive.point_set import CollocationPointSet
from stfe.analysis.residual_weights import compute_growth_weights
from stfe.analysis.scales import estimate_scales
from stfe.lifting.projection import build_heat_series
from stfe.pinn.extensions.coordinate_encodings import CoordinateEncoding
from stfe.pinn.model import Model
from stfe.pinn.network import Network
from stfe.pinn.trainer import create_window
from stfe.pinn.window import Window
from stfe.symbolic.jets import JetLayout

pytestmark = pytest.mark.quick

ENCODING_KINDS = [("raw",), ("circle",), ("fold", "circle"), ("line", "fold", "circle")]


def build_random_window(kinds, rbf_count=5, uses_initial_feature=True):
    generator = torch.Generator().manual_seed(0)
    encodings = tuple(CoordinateEncoding(kind, -1.0, 2.0) for kind in kinds)
    spatial_input_count = sum(encoding.input_count for encoding in encodings)
    network = Network(
        spatial_input_count, spatial_input_count + 1 + uses_initial_feature, rbf_count, min(rbf_count, 2), 6, 2
    )
    theta = torch.randn(network.parameter_count, dtype=torch.float64, generator=generator) / 2
    points = torch.rand(9, len(kinds) + 1, dtype=torch.float64, generator=generator)
    window = Window(
        0.2,
        0.9,
        encodings,
        network,
        theta,
        kinds != ("raw",),
        (0.3,),
        (1.7,),
        uses_initial_feature=uses_initial_feature,
    )
    return window, points[:, 1:], points[:, 0]


def build_initial_jet(x, layout):
    u = x.sum(1)
    return layout.assemble_jet(u.sin(), u * 0, [u.cos()] * layout.dim, [-u.sin()] * layout.dim)


def evaluate_reference_formula(window, theta, x, t):
    """Evaluate u by the documented formula, with operations that autograd can differentiate."""
    centres, shape_parameters, weights, *layers = window.network.unpack_parameters(theta)
    y = []
    for encoding, column in zip(window.encodings, x.T, strict=True):
        s = (column + 1) / 3
        circle = [(2 * torch.pi * s).cos(), (2 * torch.pi * s).sin()]
        y += {"raw": [column], "line": [2 * s - 1], "fold": [(torch.pi * s).cos()], "circle": circle}[encoding.kind]
    y, initial_state, tau = torch.stack(y, 1), x.sum(1).sin(), (t - window.t0) / window.length
    time_input = t if window.encodings[0].kind == "raw" else 2 * tau - 1
    inputs = torch.cat([y, time_input[:, None], (initial_state[:, None] - window.centres[0]) / window.scales[0]], 1)
    rbf_outputs = (-((shape_parameters * (y[..., None] - centres)) ** 2).sum(1)).exp() @ weights.T
    hidden = torch.cat([inputs[:, : window.network.input_count], rbf_outputs], 1)
    for layer in layers[:-1]:
        hidden = (hidden @ layer[:-1] + layer[-1]).tanh()
    output = window.scales[0] * (hidden @ layers[-1][:-1] + layers[-1][-1])[:, 0]
    return initial_state + tau * output if window.hard_start else window.centres[0] + output


def compute_autograd_jet(window, theta, x, t, layout):
    x, t = x.clone().requires_grad_(), t.clone().requires_grad_()
    u = evaluate_reference_formula(window, theta, x, t)
    gradient, time_derivative = torch.autograd.grad(u.sum(), (x, t), create_graph=True)
    second_derivatives = [
        torch.autograd.grad(gradient[:, i].sum(), x, create_graph=True)[0][:, i] for i in range(layout.dim)
    ]
    return layout.assemble_jet(u, time_derivative, gradient.T, second_derivatives)


@pytest.mark.parametrize("kinds", ENCODING_KINDS)
@pytest.mark.parametrize(("rbf_count", "uses_initial_feature"), [(5, True), (0, True), (5, False)])
@pytest.mark.parametrize("is_laplacian", [True, False])
def test_jets_and_their_jacobian_match_autograd(kinds, rbf_count, uses_initial_feature, is_laplacian):
    window, x, t = build_random_window(kinds, rbf_count, uses_initial_feature)
    layout = JetLayout(len(kinds), 1 if is_laplacian else len(kinds))
    input_jets, theta = build_initial_jet(x, layout)[:, None], window.theta.clone().requires_grad_()
    expected_jet = compute_autograd_jet(window, theta, x, t, layout)[:, None]
    assert torch.allclose(window.evaluate_jet(x, t, input_jets, layout), expected_jet, rtol=1e-10, atol=1e-12)

    tape, inputs = [], window.assemble_inputs(x, t, input_jets, layout)
    output = window.network(window.theta, inputs, layout, tape).requires_grad_()
    weights = torch.linspace(-1, 2, expected_jet.numel(), dtype=torch.float64).view_as(expected_jet)
    (cotangent,) = torch.autograd.grad((window.apply_ansatz(output, t, input_jets, layout) * weights).sum(), output)
    jacobian = torch.stack(
        [torch.autograd.grad(value, theta, retain_graph=True)[0] for value in (expected_jet * weights).sum((0, 1))], 1
    )
    for expected in (jacobian, jacobian.sum(1)):
        actual = window.network.backward(window.theta, inputs, layout, tape, cotangent, torch.empty_like(expected))
        assert torch.allclose(actual, expected, rtol=1e-9, atol=1e-11)


def test_widening_and_rescaling_preserve_the_function():
    window, x, t = build_random_window(ENCODING_KINDS[2])
    layout, wider_network = JetLayout(2, 1), initialization.scale_architecture(window.network)
    input_jets = build_initial_jet(x, layout)[:, None]
    for changed in (
        initialization.widen_network(window, wider_network, torch.ones(wider_network.parameter_count).double()),
        initialization.rescale_window(window, 0.5),
    ):
        assert torch.allclose(
            changed.evaluate_jet(x, t, input_jets, layout), window.evaluate_jet(x, t, input_jets, layout)
        )


@pytest.mark.parametrize(
    ("ablation", "expected_count"),
    [
        ({"rbfs": 0, "initial_feature": False}, 16_897),
        ({"rbfs": 0}, 16_961),
        ({"initial_feature": False}, 18_461),
        ({}, 18_525),
    ],
)
def test_parameter_counts_match_the_paper(ablation, expected_count):
    window = create_window(stfe.experiments.benchmark(), replace(stfe.Paper(), **ablation), 0, torch.Generator())
    assert len(window.theta) == expected_count


def test_clustered_rbfs_have_a_minimum_width():
    network, y = Network(1, 3, 24, 3, 4, 1), torch.linspace(0, 1e-3, 100, dtype=torch.float64)[None]
    theta = initialization.initialize_parameters(network, y, torch.ones(100), 0.8, torch.Generator().manual_seed(0))
    assert network.unpack_parameters(theta)[1].max() <= 20


def test_levenberg_marquardt_solves_rosenbrock():
    class Rosenbrock:
        def compute_residual(self, theta):
            return torch.stack([100 * (theta[1] - theta[0] ** 2), 1 - theta[0]])

        def linearize(self, theta):
            return self.compute_residual(theta), torch.autograd.functional.jacobian(self.compute_residual, theta).T

    theta, damping = torch.tensor([-1.2, 1.0], dtype=torch.float64), 1.0
    for _ in range(10):  # without the second-order correction, several times as many steps are needed
        theta, _, damping = levenberg_marquardt.take_step(Rosenbrock(), theta, torch.ones_like(theta), damping)
    assert theta.tolist() == pytest.approx([1, 1], abs=1e-8)


@pytest.mark.parametrize(
    ("rhs", "boundary", "initial"),
    [
        ("0.1*laplace(u) - d_dx(u)", {"x-": "neumann", "x+": {"value": 1}, "y": {"derivative": "-u"}}, "abs(x - 0.4)"),
        ("0.1*(1 + u**2)*laplace(u)", {"x": {"value": 0}, "y-": {"value": "1 + t"}, "y+": "neumann"}, "x < 0.4"),
        ("0.1*laplace(u) + u", {"x": "periodic", "y-": {"derivative": 1}, "y+": "neumann"}, "abs(x - 0.5)*y"),
    ],
)
def test_jets_with_lifting_smoothed_and_corner_inputs_match_finite_differences(rhs, boundary, initial):
    problem = stfe.Problem(rhs, {"x": (0, 1), "y": (0, 1)}, boundary, initial, 1)
    point_set = CollocationPointSet.from_model(
        Model(problem, {0: build_heat_series(problem, 1e-4, "cpu")}),
        (1.0,),
        architecture.choose_encodings(problem),
        0,
        torch.device("cpu"),
    )
    window = architecture.create_window(point_set.model, stfe.Precise(), estimate_scales(problem), 0.5, 0)
    window = replace(window, theta=window.network.initialize_xavier(torch.Generator().manual_seed(0)))
    for _ in range(2):
        point_set, window = point_set.prepare_window(window, 1e-6, stfe.Precise().blurs)
        point_set = point_set.advance_state(window)
        window = replace(window, t0=0.5, t1=1.0, time_exponent=1.0)
    points = torch.tensor([[0.02, 0.37, 0.1], [0.3, 0.9, 0.95], [0.7, 0.1, 0.5]], dtype=torch.float64)
    h = 1e-5

    def evaluate_jet(coordinates):
        return point_set.model.evaluate_jet(coordinates[:, 1:], coordinates[:, 0].contiguous(), JetLayout(2, 2))

    differences = [
        (evaluate_jet(points + h * step) - evaluate_jet(points - h * step)) / (2 * h) for step in torch.eye(3).double()
    ]
    expected_jet = torch.stack(
        [differences[0][0], differences[1][0], differences[2][0], differences[1][2], differences[2][3]]
    )
    assert torch.allclose(evaluate_jet(points)[1:], expected_jet, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("parameter_count", [1, 96, 250])
def test_blocked_gram_matrix_matches_the_product(parameter_count):
    jacobian = torch.randn(parameter_count, 40, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert torch.allclose(levenberg_marquardt.compute_gram_matrix(jacobian).tril(), (jacobian @ jacobian.T).tril())


def test_step_resolves_directions_below_the_rounding_of_the_gram_matrix():
    """Pairs of columns differ by about 1e-8, which is lost in J Jᵀ, and the residual lies along those differences."""
    jacobian = torch.block_diag(*(torch.tensor([[1, 0], [1, gap]], dtype=torch.float64) for gap in (3e-8, 1e-8)))
    expected = torch.tensor([-1, 1, -1, 1], dtype=torch.float64)

    class IllConditionedProblem:
        def compute_residual(self, theta):
            return (theta - expected) @ jacobian

        def linearize(self, theta):
            return self.compute_residual(theta), jacobian

    theta, *_ = levenberg_marquardt.take_step(
        IllConditionedProblem(), torch.zeros_like(expected), torch.ones_like(expected), 1e-22
    )
    assert torch.allclose(theta, expected, atol=1e-3)


def test_growth_weights_are_largest_where_errors_grow():
    operator, volumes = stfe.experiments.benchmark().operator, torch.tensor([1.0, 2, 1]).double()
    variables = {"u": torch.tensor([0, 6**-0.5, 1], dtype=torch.float64)}  # f' is 5, 2.5 and −10
    variables["u_xx"] = torch.zeros(3).double()
    weights = compute_growth_weights(operator, variables, volumes, 16, [1])
    assert (weights / weights[0]).tolist() == pytest.approx([1, 2 / 16, 1 / 16])  # the largest reaction saturates
    assert float(weights**2 @ volumes) == pytest.approx(4)
    assert compute_growth_weights(operator, variables, volumes, 0.9, [1]).tolist() == [1, 1, 1]
