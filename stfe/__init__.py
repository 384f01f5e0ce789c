"""STFE-PINN: physics-informed networks with RBF and initial-condition embeddings, solved to a tolerance."""

from . import experiments, standard_problems
from .interop.module_error import ModuleError, estimate_error
from .inverse.api import fit
from .inverse.result import Fitted
from .loading import load
from .pde.problem import Problem
from .recipes import Paper, Precise
from .solution import Solution
from .solver import solve
from .spectral.error_measures import error
from .spectral.field import Exact
from .spectral.level_sets import locate_interfaces, measure_interface, measure_phase_volume
from .spectral.reference_solver import reference
from .tabulated.samples import Samples
from .util.allocator import raise_mmap_threshold as _raise_mmap_threshold
from .util.error_display import configure_error_display as _configure_error_display
from .util.exceptions import FailureReason, NotConverged

# Matplotlib is slow to import, so it is loaded on first use.
lazy from .plots import plot, plot_estimate
lazy from .visualization.animation import animate

__version__ = "0.6.0"

__all__ = [
    "Exact",
    "FailureReason",
    "Fitted",
    "ModuleError",
    "NotConverged",
    "Paper",
    "Precise",
    "Problem",
    "Samples",
    "Solution",
    "animate",
    "error",
    "estimate_error",
    "experiments",
    "fit",
    "load",
    "locate_interfaces",
    "measure_interface",
    "measure_phase_volume",
    "plot",
    "plot_estimate",
    "reference",
    "solve",
    "standard_problems",
]

_configure_error_display()
_raise_mmap_threshold()
