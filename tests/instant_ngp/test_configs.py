import numpy as np
import pytest

import ngpnet
from ngpnet.config import parse_field
from ngpnet.instant_ngp import read_config
from ngpnet.layout import build_layout
from tests.field.cases import composite, formula, mlp, reading
from tests.instant_ngp.files import GRID, NERF, SURFACE, reaching, write_json

FIELD_KEYS = ("n_input_dims", "n_output_dims", "encoding", "network")


@pytest.fixture
def read(tmp_path):
    return lambda config, *more, **keys: read_config(
        write_json(tmp_path / "config.json", config), *more, **keys
    )


def test_the_surface_of_the_paper_has_its_number_of_parameters(read):
    encoding = {"otype": "HashGrid", "log2_hashmap_size": 19, "base_resolution": 16}
    config = read({"encoding": encoding, "network": mlp(64, 2)}, "sdf")
    assert build_layout(parse_field(*map(config.get, FIELD_KEYS))).n_params == 12_203_408


@pytest.mark.parametrize(
    ("mode", "keys", "finest"),
    [
        ("sdf", {}, 2048),
        ("SDF", {"aabb_scale": 16}, 32768),
        ("image", {"image_size": (301, 1001)}, 500.5),
        ("image", {"image_size": np.int64(640)}, 320),
        ("volume", {"volume_size": [30, 200, 70]}, 200),
    ],
)
def test_a_grid_reaches_the_resolution_of_its_data(read, mode, keys, finest):
    assert read(SURFACE, mode, **keys)["encoding"] == reaching(GRID, finest)


def test_only_what_is_missing_is_derived(read):
    def encoding(keys):
        return read(SURFACE | {"encoding": keys}, "image", image_size=4096)["encoding"]

    stated = GRID | {"per_level_scale": 1.5}
    assert encoding(stated) == stated
    assert encoding(GRID | {"per_level_scale": 0}) == reaching(GRID, 2048)
    assert encoding({"otype": "HashGrid", "log2_hashmap_size": 11})["base_resolution"] == 32
    assert encoding({"otype": "DenseGrid", "n_features": 10})["per_level_scale"] == 2  # 128 to 2048
    assert encoding(composite(GRID)) == composite(GRID)


def test_parents_are_patched_in_turn_each_from_its_own_folder(tmp_path):
    adam = {"otype": "Adam", "learning_rate": 0.01, "beta2": 0.9}
    optimizer = {"otype": "Ema", "nested": adam}
    write_json(tmp_path / "common/base.json", NERF | {"optimizer": optimizer})
    middle = {"optimizer": {"nested": {"beta2": None}}, "dir_encoding": {"nested": [{}]}}
    write_json(tmp_path / "common/middle.json", {"parent": "base.json", **middle})
    child = {"encoding": {"n_levels": 4}, "loss": {"otype": "SmoothL1"}}
    path = write_json(tmp_path / "own/child.json", {"parent": "../common/middle.json", **child})

    config = read_config(path, "nerf", aabb_scale=4)
    position, direction = config["encoding"]["nested"]
    assert position.items() >= reaching(GRID | {"n_levels": 4}, 8192).items()
    assert direction["nested"] == [{}]
    assert config["optimizer"]["nested"] == {"otype": "Adam", "learning_rate": 0.01}
    model = ngpnet.Model(*map(config.get, FIELD_KEYS), device="cpu")
    trainer = ngpnet.Trainer(model, config["loss"], config["optimizer"])
    x = np.random.default_rng(0).random((64, 6), np.float32)
    first, *_, last = (float(trainer.step(x, x[:, :4])) for _ in range(20))
    assert last < first / 2


def test_a_third_plane_takes_z_and_x(read):
    planes = composite(*(reading(2, GRID, begin) for begin in range(3)))
    position, _ = read(NERF | {"encoding": planes}, "nerf")["encoding"]["nested"]
    assert [child.get("dims") for child in position["nested"]] == [None, None, [2, 0]]


def test_a_circle_of_parents(tmp_path):
    write_json(tmp_path / "other/b.json", {"parent": "../a.json"})
    path = write_json(tmp_path / "a.json", {"parent": "other/b.json"})
    with pytest.raises(ValueError, match=r"circular: .*a\.json -> .*b\.json -> .*a\.json"):
        read_config(path, "sdf")


SUMMED = composite(reading(3, formula("Identity")), reduction="Sum")


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ({"parent": "gone.json"}, ["sdf"], r"config\.json: its \"parent\" is 'gone\.json', but"),
        ({"parent": 3}, ["sdf"], '"parent" is 3'),
        ({"parent": "config.json"}, ["sdf"], "circular"),
        (SURFACE | {"encoding": {"otype": "Takikawa"}}, ["sdf"], r"config\.json: .*'Takikawa'"),
        (SURFACE | {"loss": {"otype": "Huber."}}, ["sdf"], r"config\.json: loss: "),
        (SURFACE, ["image"], "pass image_size"),
        (SURFACE, ["image", 1, (3, 4, 5)], "image_size.* a list of 2"),
        (SURFACE, ["volume"], "pass volume_size"),
        (SURFACE, ["nerf"], '"dir_encoding" is missing'),
        (SURFACE, ["mesh"], "one of nerf, sdf, image, volume"),
        (SURFACE, ["sdf", 0], '"aabb_scale" is 0'),
        (NERF | {"dir_encoding": SUMMED}, ["nerf"], "dir_encoding: .* multiple of 16 wide"),
        (NERF | {"rgb_network": {"n_neurons": 0}}, ["nerf"], 'rgb_network: "n_neurons" is 0'),
    ],
)
def test_a_fault_is_named(read, config, arguments, message):
    with pytest.raises(ValueError, match=message):
        read(config, *arguments)
