"""A huge, deeply nested or highly compressed file is refused at little cost."""

import gzip
import json
import zlib

import msgpack
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save

import ngpnet
from ngpnet.checkpoints import open_checkpoint, read_snapshot
from tests.budget import cheaply
from tests.training.setups import FIELD

TOO_MUCH = "too much for a model of"


@pytest.fixture
def model():
    return ngpnet.Model(**FIELD, device="cpu")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def bomb(mebibytes):
    """A zlib stream of a thousandth of its size. After a full flush, each block is the same."""
    stream = zlib.compressobj()
    start = stream.compress(b"\x81\xadparams_binary\xc6\x7f\xff\xff\xff")
    start += stream.flush(zlib.Z_FULL_FLUSH)
    block = stream.compress(bytes(2**20)) + stream.flush(zlib.Z_FULL_FLUSH)
    return start + block * mebibytes


def packed_list(key, item, count):
    return b"\x81" + msgpack.packb(key) + b"\xdd" + count.to_bytes(4, "big") + item * count


SNAPSHOTS = {
    "bomb": (lambda: bomb(2048), TOO_MUCH),
    "packed_maps": (lambda: packed_list("camera", b"\x80", 2**21), 'no "params_binary"'),
    "packed_weights": (lambda: packed_list("params_binary", b"\x80", 2**21), "neither binary"),
    "packed_keys": (lambda: b"\xdf\x00\x10\x00\x00" + bytes(2**21), TOO_MUCH),
    "packed_promises": (lambda: b"\x81\xa1a" + b"\xdd\x00\x10\x00\x00" * 2**18, "damaged"),
    "packed_depth": (lambda: b"\x81\xa8snapshot" * 2**17, "damaged"),
    "json_maps": (lambda: gzip.compress(b"[" + b"{}," * 2**20), TOO_MUCH),
    "json_numbers": (lambda: gzip.compress(b"[" + b".5," * 2**20), TOO_MUCH),
    "json_depth": (lambda: b'{"snapshot":' * 2**16, "damaged"),
}


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_a_snapshot_that_would_expand(model, path, name):
    contents, message = SNAPSHOTS[name]
    path.write_bytes(contents())
    with cheaply(8), pytest.raises(ValueError, match=f"file: .*{message}"):
        model.load_snapshot(path)


def test_a_large_model_leaves_a_bomb_no_more_room(path):
    path.write_bytes(bomb(1024))
    with cheaply(8), pytest.raises(ValueError, match=r"32 times its size.*decompress it first"):
        read_snapshot(path, 450_000_000)


@pytest.mark.posix
def test_a_huge_file(model, path):
    model.save(path)
    with path.open("r+") as file:
        file.truncate(2**36)
    with cheaply(), pytest.raises(ValueError, match=TOO_MUCH):
        model.load_snapshot(path)
    with cheaply(), pytest.raises(ValueError, match="not an ngpnet checkpoint"):
        ngpnet.load(path, "cpu")


def test_instant_ngps_largest_density_grid_and_adams_state_fit(model, path):
    params = np.arange(model.field.n_params, dtype="<f2")
    snapshot = {
        "density_grid_binary": bytes(8 * 128**3 * 2),
        "nerf": {"dataset": {"xforms": [{"start": np.eye(4).tolist()}] * 5000}},
        "optimizer": {"moments_binary": bytes(12 * params.size)},
        "params_binary": params.tobytes(),
    }
    path.write_bytes(gzip.compress(msgpack.packb({"snapshot": snapshot}), 1))
    model.load_snapshot(path)
    np.testing.assert_array_equal(model.get_params(), params)


def test_a_large_snapshot_in_json_has_room_for_adams_state(path):
    model = ngpnet.Model(2, None, {"otype": "Grid", "log2_hashmap_size": 12}, device="cpu")
    n = model.field.n_params
    state = {"bytes": [255] * (20 * n)}
    path.write_text(json.dumps({"optimizer": state, "params_binary": {"bytes": [0] * (4 * n)}}))
    model.load_snapshot(path)
    assert not model.get_params().any()


METADATA = {
    "header": ("notes", " " * 2**23, "header would have more than 8388608 bytes"),
    "config": ("config", "[" + "{}," * 2**19 + "0]", '"config" has more than'),
    "levels": ("levels", "[" + "{}," * 2**19 + "0]", '"levels" has more than'),
    "depth": ("config", '{"encoding":' * 2**16, '"config" is missing or damaged'),
}


@pytest.mark.parametrize("name", METADATA)
def test_a_checkpoint_with_too_much_metadata(model, path, name):
    key, text, message = METADATA[name]
    model.save(path)
    with safe_open(path, "numpy") as file:
        contents = save(load_file(path), file.metadata() | {key: text})
    path.write_bytes(contents)
    with cheaply(), pytest.raises(ValueError, match=message):
        ngpnet.load(path, "cpu")


def test_brackets_in_a_string_are_no_nesting(model, path):
    model.save(path)
    with safe_open(path, "numpy") as file:
        notes = json.dumps(['"' + "[" * 5000])
        contents = save(load_file(path), file.metadata() | {"notes": notes})
    path.write_bytes(contents)
    with open_checkpoint(path) as checkpoint:
        assert checkpoint.record("notes", list) == json.loads(notes)


def test_the_most_levels_that_a_field_can_have_fit_a_checkpoint(path):
    grid = {"otype": "DenseGrid", "n_levels": 128, "n_features_per_level": 1}
    grid |= {"base_resolution": 1, "per_level_scale": 1.0001}
    grid |= {"dims_to_encode_begin": 0, "n_dims_to_encode": 7}
    encoding = {"otype": "Composite", "reduction": "Sum", "nested": [grid] * 127}
    model = ngpnet.Model(7, None, encoding, device="cpu")
    model.save(path)
    assert ngpnet.load(path, "cpu").field.config == model.field.config
