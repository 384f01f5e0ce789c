"""Discontinuities that do not lie on element edges, such as the edge of a disc."""

import numpy as np
import torch

from ..pde.problem import Problem
from ..symbolic.expression import DISCONTINUOUS_OPERATIONS, Expression, find_switching_functions
from ..symbolic.variables import select_unknown_variables
from ..util.arrays import Array
from ..util.deadline import check_deadline
from .mesh import Mesh

CELL_SAMPLE_COUNT = 256  # quasi-random points in each cell that a discontinuity crosses
CELL_BLOCK_SIZE = 2048  # cells sampled in one batch


def find_unaligned_jumps(formula: Expression) -> list[Expression]:
    """Return the switching functions of the discontinuities that are not at a fixed value of one coordinate or of t."""

    def is_unaligned(function: Expression) -> bool:
        return len(function.variables) > 1 or bool(select_unknown_variables(function.variables))

    functions = (find_switching_functions(node)[-1] for node in formula.nodes if node.op in DISCONTINUOUS_OPERATIONS)
    return [function for function in functions if is_unaligned(function)]


def sample_initial_state(problem: Problem, mesh: Mesh) -> Array:
    """Return the initial values [fields, *mesh.shape], with cell averages at discontinuities."""
    return np.stack([sample_cell_averages(problem, mesh, formula) for formula in problem.equation.initial_fields])


def sample_cell_averages(problem: Problem, mesh: Mesh, initial_state: Expression) -> Array:
    """Return `initial_state` at the nodes, with cell averages where a discontinuity crosses the cell of a node.

    The size of a node's cell is its quadrature weight. Point values alone would displace the discontinuity by up to a
    cell, and diffusion conserves the resulting error of the integral.
    """

    def evaluate_formula(formula: Expression, coordinates: tuple[Array, ...]) -> Array:
        values = formula(dict(zip(problem.axes, map(torch.from_numpy, coordinates), strict=True))).numpy()
        return np.broadcast_to(values, np.broadcast_shapes(*(axis.shape for axis in coordinates)))

    values = evaluate_formula(initial_state, mesh.coordinates).copy()
    cell_edges = [axis_mesh.edges[0] + np.r_[0, axis_mesh.mass.cumsum()] for axis_mesh in mesh.axis_meshes]
    is_crossed = np.zeros(mesh.shape, dtype=bool)
    for switching_function in find_unaligned_jumps(initial_state):
        is_positive = evaluate_formula(switching_function, np.ix_(*cell_edges)) > 0
        is_corner_positive = np.lib.stride_tricks.sliding_window_view(is_positive, mesh.shape).reshape(-1, *mesh.shape)
        is_crossed |= is_corner_positive.any(0) & ~is_corner_positive.all(0)

    sobol = torch.quasirandom.SobolEngine(problem.dim, scramble=True, seed=0)
    offsets = sobol.draw(CELL_SAMPLE_COUNT, dtype=torch.float64).numpy()
    crossed_cells = np.argwhere(is_crossed)
    for start in range(0, len(crossed_cells), CELL_BLOCK_SIZE):
        check_deadline()
        indices = tuple(crossed_cells[start : start + CELL_BLOCK_SIZE].T)
        points = tuple(
            edges[index, None] + axis_mesh.mass[index, None] * offset
            for edges, axis_mesh, index, offset in zip(cell_edges, mesh.axis_meshes, indices, offsets.T, strict=True)
        )
        values[indices] = evaluate_formula(initial_state, points).mean(1)
    return values
