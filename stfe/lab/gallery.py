"""The problems of notebook 12: a disc by a smoothed mask, and four harder problems.

Those four are from the code of Kütük and Yücel (mustafakutuk/AC_PINN), with new random fields.
"""

import math

import numpy as np
import scipy
lazy import xarray

from ..pde.problem import Problem
from ..tabulated.samples import NOT_A_KNOT, Samples

REFERENCE_TOL = 2e-5
LOG_TERM = "log((1 + u)/(1 - u))"
TORUS = {"x": (0, 2 * math.pi), "y": (0, 2 * math.pi)}
DISC_WAVENUMBER = 1.8411837813  # the first zero of the derivative of J₁
BESSEL_TERM_COUNT = 10  # the remainder is below 1e-12 in the disc
DISCS = (  # the centre and the radius of each disc, in units of π
    ("1/2", "1/2", "1/5"),
    ("1/4", "3/4", "2/15"),
    ("1/2", "5/4", "2/15"),
    ("1", "1/4", "1/10"),
    ("3/2", "1/4", "1/10"),
    ("1", "1", "1/4"),
    ("3/2", "3/2", "1/4"),
)


def build_logarithmic_potential(scale: float = 0.99, t_end: float = 5.0) -> Problem:
    """Return seven discs under a logarithmic potential.

    The potential is singular at u = −1, so `Problem` rejects the original `scale` of 1.
    """
    # Outside a disc its term is exp(−10⁴), which underflows to 0.
    distances = (f"sqrt((x - {x}*pi)**2 + (y - {y}*pi)**2) - {r}*pi" for x, y, r in DISCS)
    discs = " + ".join(f"2*exp(-0.01/min({distance}, -0.001)**2)" for distance in distances)
    return Problem(f"0.01*laplace(u) + u - 0.125*{LOG_TERM}", TORUS, "periodic", f"{scale}*({discs} - 1)", t_end)


def build_phase_separation(seed: int = 0, t_end: float = 20.0) -> Problem:
    """Return phase separation from a small random field."""
    return Problem(
        f"0.0032*laplace(u) + 0.6*u - 0.15*{LOG_TERM}", TORUS, "periodic", generate_random_field(seed), t_end
    )


def build_degenerate_mobility(seed: int = 1, t_end: float = 10.0) -> Problem:
    """Return phase separation with a mobility that vanishes in the pure phases."""
    return Problem(
        f"(1 - u**2)*(0.0032*laplace(u) + 1.9*u - 0.5*{LOG_TERM})",
        TORUS,
        "periodic",
        generate_random_field(seed),
        t_end,
    )


def build_shear_flow(t_end: float = 0.06) -> Problem:
    """Return a small square that a shear flow stretches until it dissolves."""
    rhs = "100*(x - 0.5)*d_dy(u) + 0.01*laplace(u) - 100*(u**3 - u)"
    initial = "-tanh((abs(x + y - 1) + abs(x - y) - 0.1)/(0.01*sqrt(2)))"
    return Problem(rhs, {"x": (0, 1), "y": (0, 1)}, "neumann", initial, t_end)


def build_masked_disc(mask_width: float, t_end: float = 0.3) -> Problem:
    """Return the heat equation in the unit disc with no flux through its edge, approximated on a square.

    The mask psi falls from 1 to 0 at r = 1, and the equation is u_t = div(psi grad u) / psi. The initial state is the
    slowest decaying mode of the disc, J₁(kr) cos θ, as a power series.
    """
    series = " + ".join(
        f"(-k**2*r2/4)**{index}/{math.factorial(index) * math.factorial(index + 1)}"
        for index in range(1, BESSEL_TERM_COUNT)
    )
    return Problem(
        rhs="(d_dx(psi*d_dx(u)) + d_dy(psi*d_dy(u)))/psi",
        definitions={"r2": "x**2 + y**2", "psi": "1/(1 + exp((r2 - 1)/w))", "masked_u": "psi*u"},
        domain={"x": (-1.5, 1.5), "y": (-1.5, 1.5)},
        boundary="neumann",
        initial=f"k*x/2*(1 + {series})",
        t_end=t_end,
        constants={"w": mask_width, "k": DISC_WAVENUMBER},
    )


def tabulate_disc_mode(t_end: float) -> xarray.DataArray:
    """Return the exact solution in the unit disc, exp(−k²t) J₁(kr) cos θ, at points of equal area [t, r, theta]."""
    t = xarray.DataArray(np.linspace(0, t_end, 11), dims="t")
    r = xarray.DataArray(np.sqrt((np.arange(20) + 0.5) / 20), dims="r")
    theta = xarray.DataArray(np.linspace(0, 2 * math.pi, 32, endpoint=False), dims="theta")
    u = np.exp(-(DISC_WAVENUMBER**2) * t) * scipy.special.j1(DISC_WAVENUMBER * r) * np.cos(theta)
    return u.assign_coords(t=t, x=r * np.cos(theta), y=r * np.sin(theta))


def generate_random_field(
    seed: int, filter_width: float = 2.0, amplitude: float = 0.05, node_count: int = 48
) -> Samples:
    """Return white noise on the torus, filtered by a Gaussian of standard deviation `filter_width` in wavenumber."""
    k = np.fft.fftfreq(node_count, 1 / node_count)
    nodes = np.arange(node_count) * 2 * math.pi / node_count
    spectrum = np.fft.fft2(np.random.default_rng(seed).normal(size=(node_count, node_count)))
    field = np.fft.ifft2(spectrum * np.exp(-(k[:, None] ** 2 + k**2) / (2 * filter_width**2))).real
    values = (amplitude * field / np.abs(field).max()).round(7)  # rounded, so that the digest is portable
    return Samples(values, x=nodes, y=nodes, interpolant=NOT_A_KNOT)  # as in the stored runs and references
