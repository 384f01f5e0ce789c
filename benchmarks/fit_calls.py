"""The CPU time of tabulated functions and of their fits, on small and large inputs."""

import tempfile
from dataclasses import replace
from functools import partial

import numpy as np
from daily_work import measure_cpu_seconds

import stfe
from stfe.lab.function_fits import REACTION
from stfe.lab.table import Table

NOISE = 0.02
FIT_TOL = 1e-3  # for both sizes: by default, more samples would also tighten the solves


def time_calls(table_size: int, knot_count: int, sample_count: int, pixel_count: int) -> dict[str, float]:
    """Return the CPU seconds of each call on the 1D reaction case, by label."""
    generator, truth = np.random.default_rng(0), stfe.reference(REACTION.true_problem, 1e-4)
    nodes, knots = np.linspace(-1.1, 1.1, table_size), np.linspace(-1.1, 1.1, knot_count)
    x, t = generator.uniform(0, 1, (2, sample_count))
    samples = {"x": x, "t": t, "u": generator.normal(truth(x=x, t=t), NOISE)}
    frames = truth.to_xarray(t=np.linspace(0, 1, 6), x=np.linspace(0, 1, pixel_count))
    frames += generator.normal(0, NOISE, frames.shape)
    function = stfe.Samples(REACTION.evaluate_truth("f", nodes), u=nodes)
    guess = REACTION.problem.at(f=stfe.Samples(0 * knots, u=knots))

    seconds = {}
    seconds["`Problem(...)` with a function"], known = measure_cpu_seconds(partial(guess.at, f=function))
    seconds["`solve`, that problem to 1e-3"], _ = measure_cpu_seconds(partial(stfe.solve, known, 1e-3))
    fit = partial(stfe.fit, unknown=["f"], tol=FIT_TOL)
    seconds["`fit` a function to a table"], _ = measure_cpu_seconds(partial(fit, guess, samples))
    seconds["`fit` it to six frames, the first noisy"], fitted = measure_cpu_seconds(
        partial(fit, replace(guess, initial=None), frames)
    )
    with tempfile.TemporaryDirectory() as directory:
        seconds["`Fitted.save`"], _ = measure_cpu_seconds(partial(fitted.save, f"{directory}/fit.stfe"))
        seconds["`Fitted.load`"], _ = measure_cpu_seconds(partial(stfe.Fitted.load, f"{directory}/fit.stfe"))
    return seconds


def tabulate_fit_calls() -> Table:
    """Tabulate the times on a small and on a large input. docs/benchmarks.md describes the inputs."""
    small, large = time_calls(12, 12, 500, 64), time_calls(100_000, 60, 50_000, 1024)
    rows = [(label, f"{small[label]:.2f}", f"{large[label]:.2f}") for label in small]
    return Table(["CPU seconds for", "Small", "Large"], rows)
