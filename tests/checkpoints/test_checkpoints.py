import json
import os
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import ngpnet
from tests.optimizers.trees import TREES
from tests.reference import relative_error
from tests.training.setups import (
    ADAM,
    FIELD,
    apply_gradient,
    ragged_model,
    small_trainer,
    smooth_data,
)

X, TARGET, _ = smooth_data(100)
VERSION_1 = Path(__file__).parent / "version_1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def contents(path):
    with safe_open(path, "numpy") as file:
        return file.metadata(), {name: a.copy() for name, a in load_file(path).items()}


@pytest.mark.emulate(None)
def test_a_model_keeps_its_settings_and_its_inference_weights(device, path):
    model = ngpnet.Model(**FIELD, seed=2**63, precision="float32", device=device)
    trainer = ngpnet.Trainer(model, optimizer=TREES["instant_ngp"])
    model.active_levels = 3
    for _ in range(3):
        apply_gradient(trainer, np.ones(model.field.n_params))
    for saved in (model, trainer):
        saved.save(path)
        loaded = ngpnet.load(str(path), device)
        assert loaded.field.config == model.field.config
        assert (loaded.seed, loaded.active_levels) == (2**63, 3)
        np.testing.assert_array_equal(loaded.get_params(), model.inference_params.numpy())
        np.testing.assert_array_equal(loaded(X), model(X))


@pytest.mark.parametrize("config", [ADAM, *TREES.values()], ids=["adam", *TREES])
def test_a_trainer_resumes_bit_for_bit_even_after_a_visit_to_the_cpu(device, path, config):
    def train(trainer):
        return [float(trainer.step(X, TARGET, batch_size=50)) for _ in range(5)]

    trainer = small_trainer(device, optimizer=config)
    trainer.step(X, TARGET * np.nan)
    train(trainer)
    trainer.learning_rate *= 0.7
    trainer.save(path)
    ngpnet.Trainer.load(path, "cpu").save(path)
    resumed = ngpnet.Trainer.load(path, device)
    assert (resumed.steps, resumed.skipped_steps) == (5, 1)
    assert train(resumed) == train(trainer)
    trainer.save(path)
    expected = path.read_bytes()
    resumed.save(path)
    assert path.read_bytes() == expected


def test_version_1_files_stay_readable(device):
    """Never write these files again. expected.npz has what they gave when they were written."""
    with np.load(VERSION_1 / "expected.npz") as archive:
        expected = dict(archive)
    model = ngpnet.load(VERSION_1 / "model.safetensors", device)
    assert relative_error(model(expected["x"]), expected["y"]) <= 2e-3
    trainer = ngpnet.Trainer.load(VERSION_1 / "trainer.safetensors", device)
    assert (trainer.steps, trainer.learning_rate) == (7, 0.75)
    for _ in range(4):
        apply_gradient(trainer, expected["gradient"])
    for name in ("params", "inference_params"):
        np.testing.assert_allclose(getattr(trainer.model, name).numpy(), expected[name], atol=2e-6)


@pytest.mark.parametrize("piece_length", [37, 2**20])
def test_version_1_files_are_written_again_as_they_were(device, path, monkeypatch, piece_length):
    monkeypatch.setattr("ngpnet.optimizers.memory.PIECE_LENGTH", piece_length)
    ngpnet.Trainer.load(VERSION_1 / "trainer.safetensors", device).save(path)
    (metadata, tensors), expected = contents(path), contents(VERSION_1 / "trainer.safetensors")
    metadata.pop("written_by", None)
    np.testing.assert_equal((metadata, tensors), expected)
    assert all(tensors[name].dtype == tensor.dtype for name, tensor in expected[1].items())


def edited(key, change):
    def edit(metadata, _):
        record = json.loads(metadata[key])
        change(record)
        metadata[key] = json.dumps(record)

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m, t: m.clear(), "not an ngpnet checkpoint"),
        (lambda m, t: m.update(format_version="2"), "version 2, which is newer"),
        (lambda m, t: m.update(config="{"), '"config" is missing or damaged'),
        (lambda m, t: m.pop("trainer"), "a model but no trainer"),
        (lambda m, t: t.pop("optimizer.counts"), 'no tensor "optimizer.counts"'),
        (lambda m, t: t.update(params=t["params"][1:]), 'tensor "params" is F32'),
        (lambda m, t: t.update(params=t["params"].astype("f2")), 'tensor "params" is F16'),
        (edited("levels", lambda levels: levels[1].update(scale=7.0000005)), "level table"),
        (edited("levels", list.pop), "level table has no level"),
        (edited("config", lambda config: config.pop("network")), 'has no "network"'),
        (edited("config", lambda c: c["network"].update(skip=2)), 'network has .* key "skip"'),
        (edited("trainer", lambda t: t["optimizer"].update(amsgrad=True)), '"amsgrad"; upgrade'),
        (edited("trainer", lambda t: t["loss"].update(delta=1)), "loss has the unknown key"),
        (edited("trainer", lambda t: t.update(clip=1)), 'trainer has the unknown key "clip"'),
        (edited("model", lambda model: model.update(blend=1)), "model has the unknown key"),
        (edited("model", lambda model: model.update(seed="one")), '"seed" is'),
        (edited("trainer", lambda trainer: trainer.update(learning_rate=-1)), "learning_rate"),
    ],
)
def test_a_damaged_file_is_refused_by_name(path, damage, message):
    small_trainer("cpu").save(path)
    metadata, tensors = contents(path)
    damage(metadata, tensors)
    save_file(tensors, path, metadata or None)
    with pytest.raises(ValueError, match=rf"run\.safetensors: .*{message}"):
        ngpnet.Trainer.load(path, "cpu")


def test_records_and_tensors_that_a_later_version_adds_are_ignored(path):
    trainer = small_trainer("cpu")
    trainer.save(path)
    metadata, tensors = contents(path)
    save_file(tensors | {"thumbnail": np.ones(3)}, path, metadata | {"notes": "not JSON"})
    np.testing.assert_array_equal(ngpnet.Trainer.load(path, "cpu").model(X), trainer.model(X))


def test_a_file_names_the_version_that_wrote_it(path, monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", {"ngpnet": "1.2.3"}.get)
    small_trainer("cpu").save(path)
    assert contents(path)[0]["written_by"] == '"1.2.3"'


@pytest.mark.parametrize("length", [0, 5, 200, -1])
def test_a_truncated_file_is_refused_by_name(path, length):
    small_trainer("cpu").save(path)
    path.write_bytes(path.read_bytes()[:length])
    for load in (ngpnet.load, ngpnet.Trainer.load):
        with pytest.raises(ValueError, match=r"run\.safetensors: it is truncated"):
            load(path, "cpu")


def test_a_file_that_is_cut_during_a_load_is_refused(path):
    ngpnet.Model(2, None, {"otype": "Grid", "log2_hashmap_size": 14}, device="cpu").save(path)

    class Interrupted(ngpnet.Trainer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            os.truncate(path, 100)

    ngpnet.Trainer(ngpnet.load(path, "cpu")).save(path)
    with pytest.raises(ValueError, match=r"run\.safetensors: it was truncated while"):
        Interrupted.load(path, "cpu")


@pytest.mark.posix
def test_a_save_during_a_load_does_not_mix_two_files(path):
    first, second = small_trainer("cpu"), small_trainer("cpu", seed=2)
    first.step(X, TARGET)
    first.save(path)
    expected = path.read_bytes()

    class Interrupted(ngpnet.Trainer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            second.save(path)

    Interrupted.load(path, "cpu").save(path)
    assert path.read_bytes() == expected


def test_every_tensor_is_aligned(path):
    ngpnet.Trainer(ragged_model("cpu")).save(path)
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    for name, tensor in load_file(path).items():
        assert (start + header[name]["data_offsets"][0]) % tensor.itemsize == 0


def test_a_missing_file_or_folder_is_named(path):
    with pytest.raises(FileNotFoundError, match=r"run\.safetensors"):
        ngpnet.load(path, "cpu")
    with pytest.raises(FileNotFoundError, match=r"run\.safetensors[/\\]+model"):
        small_trainer("cpu").save(path / "model")


def test_a_failed_write_leaves_the_old_file_and_no_other(path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    small_trainer("cpu").save(path)
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        small_trainer("cpu", seed=2).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.posix
def test_a_write_that_is_cut_short_is_an_os_error(path):
    import resource

    trainer, limits = small_trainer("cpu"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match=r"too large: .*run\.safetensors"):
            trainer.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(path.parent.iterdir())


def test_a_new_file_has_the_usual_mode(path):
    (plain := path.with_name("plain")).touch()
    small_trainer("cpu").save(path)
    assert path.stat().st_mode == plain.stat().st_mode


@pytest.mark.posix
def test_saving_keeps_a_link_and_the_files_mode(path):
    path.touch(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    small_trainer("cpu").save(link)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o640
    assert ngpnet.Trainer.load(path, "cpu").steps == 0


@pytest.mark.posix
def test_saving_replaces_no_pipe(path):
    os.mkfifo(path)
    with pytest.raises(ValueError, match=r"run\.safetensors: .*a pipe"):
        small_trainer("cpu").save(path)
    assert path.is_fifo() and list(path.parent.iterdir()) == [path]


def test_saving_replaces_no_folder(path):
    path.mkdir()
    with pytest.raises(IsADirectoryError, match=r"run\.safetensors"):
        small_trainer("cpu").save(path)
    assert path.is_dir() and list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.name != "nt", reason="other systems replace a file that is open")
def test_saving_over_a_file_that_stays_open_is_refused(path):
    small_trainer("cpu", seed=1).save(path)
    with path.open("rb"), pytest.raises(PermissionError, match=r"run\.safetensors"):
        small_trainer("cpu", seed=2).save(path)
    assert ngpnet.load(path, "cpu").seed == 1 and list(path.parent.iterdir()) == [path]


def test_saving_outlasts_a_reader_of_the_old_file(path):
    small_trainer("cpu").save(path)
    trainer = small_trainer("cpu", seed=2)
    reading = threading.Timer(0.5, path.open("rb").close)
    reading.start()
    trainer.save(path)
    reading.join()
    assert ngpnet.load(path, "cpu").seed == 2 and list(path.parent.iterdir()) == [path]
