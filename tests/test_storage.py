"""The keys of the file format; damaged, edited and oversized files; failed writes; checkpoints loaded as solutions."""

import errno
import io
import shutil
import tracemalloc
import zipfile
from contextlib import suppress

import numpy as np
import pytest
import torch
from record_helpers import FIRST_WINDOW, FORMATS_DIRECTORY, read_header, read_record, write_edited_copy

import stfe
from stfe.files import storage

HEAT = stfe.Problem("0.1*laplace(u)", {"x": (0, 1)}, "neumann", "cos(pi*x)", 1)
SMALL_PAPER = stfe.Paper(width=4, depth=1, rbfs=2, epochs=2, steps_per_epoch=2)


def list_key_paths(value, keys=()):
    """Return the path of every value in nested data, with only the first item of each list."""
    children = value.items() if isinstance(value, dict) else enumerate(value[:1] if isinstance(value, list) else ())
    return [keys, *(path for key, child in children for path in list_key_paths(child, (*keys, key)))]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        ((), None, "record"),
        (("model", "windows"), [], "at least one window"),
        (("model", "lift"), None, r"liftings\[0\] must be present"),
        (("model", "problem", "rhs"), "0.2*laplace(u)", "equal to settings.problem"),
        (("model", "problem", "initial"), "x", "equal to settings.problem"),
        (("model", "lift", "corners", 0, 1, 1), 10**9, "corners"),
        (("model", "lift", "diffusions", 0), -1.0, "diffusions"),
        (("model", "windows", 1, "t0"), 0.6, "where the previous window ends"),
        (("model", "windows", 1, "t1"), 2.0, "t1"),
        ((*FIRST_WINDOW, "theta"), [1], "theta"),
        ((*FIRST_WINDOW, "t1"), 0, "above t0"),
        ((*FIRST_WINDOW, "scale"), "1", "scale"),
        ((*FIRST_WINDOW, "centre"), float("nan"), "centre"),
        ((*FIRST_WINDOW, "charts", 0, "kind"), "spiral", "kind"),
        ((*FIRST_WINDOW, "charts", 0, "upper"), 2.0, "charts"),
        ((*FIRST_WINDOW, "network", "depth"), 10**10, "depth"),
        ((*FIRST_WINDOW, "network", "depth"), 2, "size of its network"),
        ((*FIRST_WINDOW, "junctions"), [], "inputs"),
        ((*FIRST_WINDOW, "junctions", 0, 0), 9, "corners"),
        ((*FIRST_WINDOW, "blur", "times"), [2.0], "mixture"),
        (("error_estimate",), -1e-3, "error_estimate"),
        (("error_curve", 1), [0.0], "error_curve"),
    ],
)
def test_edited_solution_raises_and_names_the_value(tmp_path, keys, value, message):
    path = write_edited_copy(FORMATS_DIRECTORY / "2.stfe", tmp_path / "edited.stfe", keys, value)
    with pytest.raises(ValueError, match=rf"edited\.stfe is damaged.*{message}"):
        stfe.load(path)


@pytest.mark.parametrize("value", [None, "text", -1, 10**12])
def test_any_single_edit_raises_at_load_or_leaves_a_usable_solution(tmp_path, value):
    for keys in list_key_paths(read_header(FORMATS_DIRECTORY / "1.stfe")["record"]):
        try:
            solution = stfe.load(write_edited_copy(FORMATS_DIRECTORY / "1.stfe", tmp_path / "edited.stfe", keys, value))
        except ValueError:
            continue
        assert np.isfinite(solution(x=0.5, t=[0, 0.3, 1])).all(), keys
        assert solution._repr_html_() and solution.get_export_attributes()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (("state",), {}),
        (("state", "budget", "weights"), [1.0]),
        (("state", "pace", "gain"), 0),
        (("state", "plan"), [{"t0": 0.0}]),
        (("state", "estimate", "edges", 0), [0.5, 0.1]),
        (("state", "estimate", "totals"), []),
        (("state", "estimate", "edges", 0), [-1.0, 1.0]),
        (("state", "estimate"), None),
        (("state", "failed_checks"), ["text"]),
        (("history",), None),
    ],
)
def test_edited_checkpoint_raises_on_resume(tmp_path, keys, value):
    path = write_edited_copy(FORMATS_DIRECTORY / "2.checkpoint", tmp_path / "edited", keys, value)
    with pytest.raises(ValueError, match="edited is damaged"):
        stfe.solve(stfe.experiments.hump(t_end=0.3), 1e-4, checkpoint=path)


def test_unknown_keys_in_a_checkpoint_state_are_accepted(tmp_path):
    path = write_edited_copy(FORMATS_DIRECTORY / "2.checkpoint", tmp_path / "edited", ("state", "extra"), [1])
    assert read_record(path, "checkpoint")["state"]["extra"] == [1]


def test_bit_flip_raises_or_changes_nothing(tmp_path):
    original, path = (FORMATS_DIRECTORY / "1.stfe").read_bytes(), tmp_path / "flipped.stfe"
    expected = stfe.load(FORMATS_DIRECTORY / "1.stfe")(x=0.3, t=0.9)
    for bit_index in np.random.default_rng(0).choice(8 * len(original), 1000, replace=False):
        content = bytearray(original)
        content[bit_index // 8] ^= 1 << bit_index % 8
        path.write_bytes(content)
        with suppress(ValueError):
            assert stfe.load(path)(x=0.3, t=0.9) == expected


def build_oversized_array_header():
    content = io.BytesIO()
    np.lib.format.write_array_header_1_0(content, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    return content.getvalue()


@pytest.mark.parametrize(
    "build_content", [build_oversized_array_header, lambda: bytes(storage.ALWAYS_ALLOWED_CONTENT_BYTES)]
)
def test_declared_size_is_checked_before_allocation(tmp_path, build_content):
    path = shutil.copy(FORMATS_DIRECTORY / "1.stfe", tmp_path)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("array99.npy", build_content())
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="damaged.*(reshape|the limit)"):
            stfe.load(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < storage.ALWAYS_ALLOWED_CONTENT_BYTES / 10


def test_highly_compressible_data_is_written_so_that_it_can_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "ALWAYS_ALLOWED_CONTENT_BYTES", 1000)
    solution = stfe.load(FORMATS_DIRECTORY / "1.stfe")
    solution.history = [{"loss": 1.0}] * 100_000
    solution.save(tmp_path / "run.stfe")
    assert stfe.load(tmp_path / "run.stfe").history == solution.history


def test_exhausted_gpu_memory_is_not_reported_as_damage():
    def exhaust_memory(record):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(torch.OutOfMemoryError):
        storage.read_record(FORMATS_DIRECTORY / "1.stfe", "solution", exhaust_memory, torch.device("cpu"))


@pytest.mark.quick
@pytest.mark.parametrize("names_temporary", [True, False])
def test_failed_write_names_the_given_path(tmp_path, names_temporary):
    with pytest.raises(PermissionError) as failure, storage.write_atomically(tmp_path / "run.stfe") as temporary:
        raise OSError(errno.EACCES, "Permission denied", str(temporary) if names_temporary else None)
    assert failure.value.filename == str(tmp_path / "run.stfe")


def test_longest_file_name_can_be_written(tmp_path):
    stfe.load(FORMATS_DIRECTORY / "1.stfe").save(tmp_path / ("a" * 250 + ".stfe"))


@pytest.mark.parametrize("path", sorted(FORMATS_DIRECTORY.glob("*.checkpoint")), ids=lambda path: path.name)
def test_checkpoint_of_each_format_loads_as_a_solution(path):
    solution = stfe.load(path)
    assert solution.history == read_header(path)["record"]["history"]
    assert stfe.error(solution, stfe.reference(solution.problem, 1e-5)) < 1e-2


def test_best_pass_of_a_checkpoint_takes_precedence_over_the_pass_in_progress(tmp_path):
    record = read_record(FORMATS_DIRECTORY / "2.checkpoint", "checkpoint")
    best = {"model": record["model"], "error_estimate": 1e-9}  # an underestimate, which `load` must not use
    in_progress = record["model"] | {"windows": record["model"]["windows"][:1]}
    storage.write_record(tmp_path / "run", "checkpoint", record | {"model": in_progress, "best": best})
    solution = stfe.load(tmp_path / "run")
    error = stfe.error(solution, stfe.reference(solution.problem, 1e-5))
    assert (solution.t_reached, solution.error_estimate) == (0.3, pytest.approx(error, rel=0.2))


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (HEAT, {"recipe": SMALL_PAPER}),
        (stfe.experiments.hump(t_end=0.1), {"tol": 1e-4}),  # it takes two passes
        (HEAT, {"recipe": stfe.Precise(steps=2, rbfs=0, initial_feature=False, hard_start=False)}),
        (stfe.Problem("laplace(u)", {"x": (0, 1)}, "neumann", 0, 1), {"tol": 1e-2}),
        (stfe.Problem("-k*u", {"x": (0, 1)}, "periodic", 1, 0.1, {"k": (1, 2)}), {"tol": 1e-1}),
    ],
)
def test_checkpoint_of_a_finished_solve_loads_as_its_solution(tmp_path, problem, options):
    solution = stfe.solve(problem, checkpoint=tmp_path / "run", **options)
    point = {"x": 0.3, "t": problem.t_end} | dict.fromkeys(problem.parameter_ranges, 1.5)
    assert stfe.load(tmp_path / "run")(**point) == solution(**point)


def assert_keys(record, expected_keys):
    assert set(record) == set(expected_keys.split())


def assert_series_keys(series):
    assert_keys(series, "diffusions coefficients error negligible corners stepped_at")


def assert_model_keys(model):
    assert_keys(model, "problem liftings windows")
    assert_keys(model["problem"], "rhs domain boundary initial t_end constants")
    for window in model["windows"]:
        assert_keys(window, "t0 t1 charts network theta hard_start centres scales onset initial_feature input_features")
        assert_keys(window["input_features"][0], "smoothed corners correctors")
        assert_keys(window["charts"][0], "kind lower upper")
        assert_keys(window["network"], "spatial inputs rbfs features width depth outputs own anchor")


def assert_checkpoint_keys(checkpoint):
    assert_keys(checkpoint, "settings state history seconds model best")
    assert_keys(checkpoint["settings"], "problem recipe tol seed")
    assert_model_keys(checkpoint["model"])


@pytest.mark.quick
def test_saved_solution_has_the_keys_of_format_5(tmp_path):
    """Existing files depend on these keys. A change needs a new format version and a migration."""
    stfe.load(FORMATS_DIRECTORY / "2.stfe").save(tmp_path / "run.stfe")
    header = read_header(tmp_path / "run.stfe")
    assert_keys(header, "format kind record")
    assert (header["format"], header["kind"]) == (5, "solution")
    assert_keys(header["record"], "settings error_estimate error_curve history seconds hardware model")
    assert_keys(header["record"]["settings"], "problem recipe tol seed")
    model = header["record"]["model"]
    assert_model_keys(model)
    assert_series_keys(model["liftings"][0])
    smoothed_features = model["windows"][1]["input_features"][0]["smoothed"]
    assert_keys(smoothed_features, "lift times mixture order steepness")
    assert_series_keys(smoothed_features["lift"])


@pytest.mark.quick
def test_saved_parameter_instance_with_a_custom_embedding_has_the_keys_of_format_5(tmp_path):
    features = torch.nn.Sequential(torch.nn.Linear(1, 3), torch.nn.Tanh())
    stfe.load(FORMATS_DIRECTORY / "3.stfe", features=features).at(a=1.3, k=0.4).save(tmp_path / "run.stfe")
    model = read_header(tmp_path / "run.stfe")["record"]["model"]
    assert model.pop("member") == {"a": 1.3, "k": 0.4}
    assert_model_keys(model)
    assert_keys(model["liftings"][0], "counts lifts error")
    assert_series_keys(model["liftings"][0]["lifts"][0])
    assert_keys(model["windows"][0]["network"]["own"], "name spatial state sample")


@pytest.mark.quick
def test_paper_checkpoint_has_the_keys_of_format_5(tmp_path):
    stfe.solve(HEAT, recipe=SMALL_PAPER, checkpoint=tmp_path / "run")
    checkpoint = read_header(tmp_path / "run")["record"]
    assert_checkpoint_keys(checkpoint)
    assert_keys(checkpoint["state"], "training epoch adam")
    assert_keys(checkpoint["history"][0], "window epoch step loss equation boundary initial seconds")


@pytest.mark.quick
def test_precise_checkpoint_has_the_keys_of_format_5(tmp_path):
    """This tolerance takes a second pass, so the checkpoint has a best pass and planned windows."""
    stfe.solve(stfe.experiments.hump(t_end=0.1), 1e-4, checkpoint=tmp_path / "run")
    checkpoint = read_header(tmp_path / "run")["record"]
    assert_checkpoint_keys(checkpoint)
    assert_keys(checkpoint["best"], "model error_estimate")
    assert_model_keys(checkpoint["best"]["model"])
    assert_keys(checkpoint["history"][0], "sweep window t1 parameters step loss seconds")
    state = checkpoint["state"]
    assert_keys(state, "sweep budget plan pace members failed_checks estimate")
    assert_keys(state["budget"], "aim times weights field_units")
    assert_keys(state["pace"], "length growth_limit gain linear_gain")
    assert_keys(
        state["estimate"],
        "edges error shares times rms_errors solution_square_integrals solution_range "
        "regularization_square_integrals weighted_final_error",
    )
    assert set(state["plan"][0]) == set(checkpoint["model"]["windows"][0])
