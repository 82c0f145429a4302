import types
import warnings

import numpy as np
import pytest

from ngpnet.config import ConfigWarning, parse_field, parse_loss
from ngpnet.config.keys import Keys


def read(value):
    return Keys({"key": value}, "place")


@pytest.mark.parametrize("value", [8, 8.0, np.int64(8), np.uint8(8), np.float32(8), np.array(8)])
def test_numbers_of_any_type_become_plain_ones(value):
    keys = read(value)
    results = keys.integer("key", 0), keys.power_of_two("key", 1, 8), keys.number("key", 0)
    assert [(type(result), result) for result in results] == [(int, 8), (int, 8), (float, 8)]


@pytest.mark.parametrize(
    "value", [2.5, -1, 11, True, "3", None, [3], np.ones(2), np.nan, np.inf, 3j, np.bool_(True)]
)
def test_a_wrong_integer_is_refused_with_its_range(value):
    with pytest.raises(ValueError, match=r'place: "key" is .+ an integer from 0 to 10'):
        read(value).integer("key", 0, 0, 10)


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e39, 10**400, True, "1e-3", None])
def test_a_number_must_be_finite_in_float32(value):
    with pytest.raises(ValueError, match="finite float32"):
        read(value).number("key", 0)


def test_open_and_closed_bounds():
    assert read(0).number("key", None, 0, below=1) == 0
    assert read(1).number("key", None, high=1, above=0) == 1
    with pytest.raises(ValueError, match=r"is 1, but .* at least 0, below 1"):
        read(1).number("key", None, 0, below=1)
    with pytest.raises(ValueError, match=r"is 0, but .* above 0, at most 1"):
        read(0).number("key", None, high=1, above=0)


def test_flags():
    assert read(np.bool_(True)).flag("key", False) is True
    with pytest.raises(ValueError, match="is 'false', but must be true or false, not text"):
        read("false").flag("key", False)


@pytest.mark.parametrize("value", ["LeakyReLU", "Leaky ReLU", "leaky_relu", np.str_("LEAKYRELU")])
def test_a_choice_has_its_canonical_spelling(value):
    assert read(value).choice("key", "ReLU", ["ReLU", "LeakyReLU"]) == "LeakyReLU"


def test_pythons_none_is_the_name_none_and_never_the_default():
    assert read(None).choice("key", "ReLU", ["ReLU", "None"]) == "None"
    with pytest.raises(ValueError, match="is None, but must be one of ReLU, Tanh"):
        read(None).choice("key", "ReLU", ["ReLU", "Tanh"])


def test_a_required_key():
    with pytest.raises(ValueError, match='"other" is missing'):
        read(1).integer("other", None)


def test_any_mapping_and_sequence():
    keys = Keys(types.MappingProxyType({"nested": ({"a": 1}, {"a": "x"})}), "top")
    first, second = keys.children("nested")
    assert first.integer("a", 0) == 1
    with pytest.raises(ValueError, match=r"top\.nested\[1\]"):
        second.integer("a", 0)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("log2_hash_map_size", "log2_hashmap_size"),
        ("N_Levels", "n_levels"),
        ("num_levels", "n_levels"),
        ("n_feature_per_level", "n_features_per_level"),
        ("interpolaton", "interpolation"),
        ("maxResolution", "max_resolution"),
    ],
)
def test_a_near_miss_is_ignored_with_a_warning_at_the_callers_line(written, meant):
    with pytest.warns(ConfigWarning, match=f'"{written}".*"{meant}"') as caught:
        config = parse_field(3, encoding={"otype": "HashGrid", written: 4})
    assert [warning.filename for warning in caught] == [__file__]
    assert config == parse_field(3, encoding={"otype": "HashGrid"})


def test_networks_losses_and_children_warn_too():
    with pytest.warns(ConfigWarning, match="n_neurons"):
        parse_field(3, 1, network={"n_nuerons": 16})
    with pytest.warns(ConfigWarning, match="otype"):
        parse_loss({"type": "L1"})
    child = {"otype": "Frequency", "n_frequency": 2}
    with pytest.warns(ConfigWarning, match=r"nested\[0\].*n_frequencies"):
        parse_field(3, encoding={"otype": "Composite", "nested": [child]})


@pytest.mark.parametrize("key", ["dtype", "precision", "output_dtype"])
@pytest.mark.parametrize("where", ["encoding", "encoding.nested[0]", "network"])
def test_a_number_type_is_sent_to_the_constructor(where, key):
    child = {"otype": "HashGrid"}
    composite, network = {"otype": "Composite", "nested": [child]}, {}
    plain = parse_field(3, 1, composite, network)
    {"encoding": composite, "network": network}.get(where, child)[key] = "float32"
    with pytest.warns(ConfigWarning, match="belongs in the constructor") as caught:
        assert parse_field(3, 1, composite, network) == plain
    assert [str(each.message).split(" is ")[0] for each in caught] == [f'{where}: "{key}"']


def test_a_projects_own_keys_pass_in_silence():
    own = {"include_xyz": True, "start_level": 4, "min_resolution": 16, "weight_norm": None, 7: 7}
    grid = {"otype": "DenseGrid", "n_levels": 2, "max_resolution": 32, "log2_hashmap_size": 19}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert parse_field(3, 1, grid | own, own) == parse_field(3, 1, grid, {})


@pytest.mark.parametrize("part", ["encoding", "network"])
def test_a_whole_config_in_place_of_its_part_warns(part):
    whole = {"encoding": {"otype": "HashGrid"}, "network": {"n_neurons": 64}}
    with pytest.warns(ConfigWarning, match=rf'pass config\["{part}"\]'):
        parse_field(3, 1, **whole | {part: whole})


def test_a_grid_without_its_otype_warns():
    with pytest.warns(ConfigWarning, match='"n_levels" is ignored.*OneBlob'):
        assert parse_field(3, encoding={"n_levels": 8}) == parse_field(3, encoding={})
