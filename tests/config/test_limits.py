"""At each limit a config is accepted, and one step past it is refused at little cost."""

import json

import pytest

import ngpnet
from ngpnet.optimizers import parse_optimizer
from tests.budget import cheaply

EMPTY = {"otype": "Empty"}


def field(*config):
    return ngpnet.Field(*config, device="cpu")


def grid(**keys):
    return {"otype": "HashGrid", **keys}


def composite(child, count, n_inputs=1, **keys):
    placed = child | {"dims_to_encode_begin": 0, "n_dims_to_encode": n_inputs}
    return {"otype": "Composite", "nested": [placed] * count, **keys}


def nest(wrap, config, depth):
    for _ in range(depth):
        config = wrap(config)
    return config


def chain(leaf, depth, n_inputs=1):
    return nest(lambda child: composite(child, 1, n_inputs), leaf, depth)


def cyclic():
    config = {"otype": "Composite", "nested": []}
    config["nested"].append(config)
    return config


def ema(nested):
    return {"otype": "Ema", "nested": nested}


def slices(count, length=1):
    return {"otype": "Composite", "nested": [{"n_params_to_optimize": length}] * count}


FLAT_GRID = grid(n_levels=128, per_level_scale=1, n_features_per_level=1)
ONE_TABLE = {"n_levels": 1, "n_features_per_level": 1, "base_resolution": 2**24}

# The largest value that is accepted, the field's arguments for a value, and the refusal's words.
FIELD_LIMITS = {
    "parameters": (30, lambda n: (2, None, grid(log2_hashmap_size=n, **ONE_TABLE)), "2147483647"),
    "inputs": (4096, lambda n: (n, 1, None, {}), '"n_input_dims".*1 to 4096'),
    "outputs": (4096, lambda n: (1, n, None, {}), '"n_output_dims".*1 to 4096'),
    "width": (256, lambda n: (n, None, {"n_bins": 16}), "width of 4112.*4096"),
    "columns": (
        3,
        lambda n: (1, None, composite({"n_bins": 4096}, n, reduction="Sum")),
        "20480.*16384",
    ),
    "grid_inputs": (7, lambda n: (n, None, grid()), "1 to 7 inputs.* 8"),
    "levels": (128, lambda n: (3, None, FLAT_GRID | {"n_levels": n}), '"n_levels".*1 to 128'),
    "resolution": (27, lambda n: (3, None, grid(n_levels=n)), "level 27 a resolution of"),
    "frequencies": (64, lambda n: (3, None, {"otype": "Frequency", "n_frequencies": n}), "1 to 64"),
    "degree": (8, lambda n: (3, None, {"otype": "SphericalHarmonics", "degree": n}), "1 to 8"),
    "neurons": (1024, lambda n: (3, 1, None, {"n_neurons": n}), '"n_neurons".*1 to 1024'),
    "layers": (128, lambda n: (3, 1, None, {"n_hidden_layers": n}), '"n_hidden_layers".*0 to 128'),
    "depth": (16, lambda n: (1, None, chain({}, n)), "16 levels deep"),
    "depth_of_nrc": (15, lambda n: (8, None, chain({"otype": "NRC"}, n, 8)), "16 levels deep"),
    "children": (256, lambda n: (1, None, composite({}, n)), "256 configs"),
    "nrc_children": (64, lambda n: (9, None, composite({"otype": "NRC"}, n, 9)), "256 configs"),
}


@pytest.mark.parametrize("limit", FIELD_LIMITS)
def test_a_field_at_a_limit_and_past_it(limit):
    most, arguments, message = FIELD_LIMITS[limit]
    with cheaply():
        config = field(*arguments(most)).config
    assert ngpnet.Field(**config).config == config  # or its checkpoint would not load
    with cheaply(), pytest.raises(ValueError, match=message):
        ngpnet.Model(*arguments(most + 1), device="cpu")


NEAR_MISSES = {"n_bins": 128} | {f"n_bins_{i}" * (1 + i % 2 * 1000): 1 for i in range(10, 74)}
ABSURD = {
    "dense": (grid(type="Dense"), 7, "parameters.*2147483647"),
    "levels": (grid(n_levels=10**100), 3, "1 to 128"),
    "all_levels": (composite(FLAT_GRID, 256, reduction="Sum"), 1, "16384"),
    "name": ({"otype": " " * 2**22 + "Grid"}, 3, "must be one of"),
    "deep": (chain(EMPTY, 5000), 1, "16 levels deep"),
    "cyclic": (cyclic(), 1, "16 levels deep"),
    "unknown_keys": (composite(NEAR_MISSES, 256, reduction="Sum"), 1, "16384"),
    "long": (composite(EMPTY, 10**6), 1, "256 configs"),
    "a_trillion_leaves": (nest(lambda child: composite(child, 10), EMPTY, 12), 1, "256 configs"),
}


@pytest.mark.parametrize("name", ABSURD)
def test_an_encoding_far_past_the_limits(name):
    encoding, n_inputs, message = ABSURD[name]
    with cheaply(16), pytest.raises(ValueError, match=message):
        ngpnet.Model(n_inputs, None, encoding, device="cpu")


def test_a_field_of_450_million_parameters_costs_nothing_until_it_has_weights(device):
    table = grid(n_features_per_level=8, log2_hashmap_size=22, base_resolution=128)
    ngpnet.Field(1, None, {}, device=device).close()  # starts the device
    with cheaply(), ngpnet.Field(3, 1, table | {"max_resolution": 8192}, {}, device=device) as made:
        assert made.n_params > 450_000_000


@pytest.fixture(scope="module")
def model():
    """Each array over its parameters takes 16 MiB."""
    table = grid(log2_hashmap_size=22, **ONE_TABLE)
    return ngpnet.Model(1, 2, table, {"n_hidden_layers": 0}, device="cpu")


OPTIMIZER_LIMITS = {
    "depth": (16, lambda n: nest(ema, {}, n), "16 levels deep"),
    "children": (256, slices, "256 configs"),
    "samples": (2**16, lambda n: {"otype": "Average", "n_samples": n}, '"n_samples".*1 to 65536'),
    "counts": (2**32 - 1, lambda n: {"otype": "Lookahead", "n_steps": n}, "1 to 4294967295"),
}


@pytest.mark.parametrize("limit", OPTIMIZER_LIMITS)
def test_an_optimizer_at_a_limit_and_past_it(model, limit):
    most, config, message = OPTIMIZER_LIMITS[limit]
    root = parse_optimizer(config(most))
    assert parse_optimizer(root.config).config == root.config
    with cheaply(), pytest.raises(ValueError, match=message):
        ngpnet.Trainer(model, optimizer=config(most + 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizer": slices(2, 2**22)}, "must add up to at most"),
        ({"optimizer": cyclic()}, "16 levels deep"),
        ({"loss": {"otype": "RelativeL2Luminance"}}, "3 or more outputs"),
        ({"loss": {"otype": "L2" * 10**5}}, "must be one of"),
    ],
)
def test_a_trainer_is_refused_before_it_allocates(model, arguments, message):
    with cheaply(), pytest.raises(ValueError, match=message):
        ngpnet.Trainer(model, **arguments)


@pytest.mark.backends("emulator", "cuda")
def test_the_outputs_of_a_luminance_loss_on_a_gpu(device):
    def trainer(n_outputs):
        model = ngpnet.Model(1, n_outputs, None, {"n_hidden_layers": 0}, device=device)
        return ngpnet.Trainer(model, {"otype": "RelativeL2Luminance"})

    assert trainer(64).steps == 0
    with pytest.raises(ValueError, match="up to 64 outputs, not 65"):
        trainer(65)


@pytest.mark.posix
def test_a_config_file_at_the_limit_and_past_it(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps({"a": 1}).ljust(2**20))
    assert ngpnet.read_config(path) == {"a": 1}
    for size in (2**20 + 1, 2**36):
        with path.open("r+") as file:
            file.truncate(size)
        with cheaply(), pytest.raises(ValueError, match=r"config\.json.*at most 1048576 bytes"):
            ngpnet.read_config(path)


def test_a_config_file_that_is_one_long_string(tmp_path):
    config = {"notes": "x" * (2**20 - 20)}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with cheaply(8):
        assert ngpnet.read_config(tmp_path / "config.json") == config


@pytest.mark.parametrize("opening", ["[", '{"nested":'])
def test_a_deeply_nested_config_file(tmp_path, opening):
    path = tmp_path / "config.json"
    path.write_text(opening * 100_000)
    with cheaply(16), pytest.raises(ValueError, match=r"config\.json.*nested too deeply"):
        ngpnet.read_config(path)
