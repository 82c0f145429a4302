"""The optimizers that wrap others. Their settings are structs in math/optimizer_wrappers.cuh."""

import math

import numpy as np

from ngpnet.config.keys import Keys, warn
from ngpnet.config.limits import MAX_AVERAGED_SAMPLES
from ngpnet.jit.declarations import pack
from ngpnet.optimizers.rules import parse_adam, parse_novograd, parse_sgd, parse_shampoo
from ngpnet.optimizers.state import Array, Reader, Stage, decay_of


def parse_stage(keys: Keys) -> Stage:
    otype = keys.choice("otype", "Adam", _PARSERS)
    stage = _PARSERS[otype](Reader(keys, otype))
    keys.warn_of_near_misses()
    return stage


def _wrapper(keys: Reader, settings: bytes, *arrays: Array) -> Stage:
    nested = parse_stage(keys.keys.child("nested"))
    keys.config["nested"] = nested.config
    return keys.stage(nested.learning_rate, settings, *arrays, nested=(nested,))


def _parse_exponential_decay(keys: Reader) -> Stage:
    base = keys.number("decay_base", 0.1)
    settings = pack(
        "ExponentialDecaySettings",
        log_base=math.log(base) if base else -1000,  # whose exponential is 0
        start=keys.integer("decay_start", 10_000, 0),
        interval=keys.integer("decay_interval", 10_000, 1),
        end=keys.integer("decay_end", 10_000_000, 0),
    )
    return _wrapper(keys, settings)


def _parse_ema(keys: Reader) -> Stage:
    keys.keys.flag("full_precision", False)  # the average is float32 either way
    return _wrapper(keys, pack("EmaSettings", decay=decay_of(keys.beta("decay", 0.99))))


def _parse_average(keys: Reader) -> Stage:
    n_samples = keys.integer("n_samples", 128, 1, MAX_AVERAGED_SAMPLES)
    arrays = Array("newer_sum"), Array("older_sum"), Array("samples", rows=n_samples)
    return _wrapper(keys, np.uint32(n_samples).tobytes(), *arrays)


def _parse_batched(keys: Reader) -> Stage:
    n_batches = keys.integer("batch_size_multiplier", 16, 1)
    return _wrapper(keys, np.uint32(n_batches).tobytes(), Array("mean_gradients"))


def _parse_lookahead(keys: Reader) -> Stage:
    alpha, n_steps = keys.number("alpha", 0.5, high=1), keys.integer("n_steps", 16, 1)
    return _wrapper(keys, pack("LookaheadSettings", alpha=alpha, n_steps=n_steps))


def _parse_composite(keys: Reader) -> Stage:
    """Its settings are its slices, which are known only once there is a model."""
    rate = keys.number("learning_rate", 1)
    keys.config["nested"] = configs = []
    nested, lengths = [], []
    for child in keys.keys.children("nested"):
        length = child.integer("n_params_to_optimize", 0)
        stage = parse_stage(child)
        configs.append(stage.config | {"n_params_to_optimize": length})
        if length:
            nested.append(stage)
            lengths.append(length)
        else:
            warn(f'{child.where}: "n_params_to_optimize" is 0 or missing, so it trains nothing')
    return keys.stage(rate, b"", nested=tuple(nested), slice_lengths=tuple(lengths))


_PARSERS = {
    "Adam": parse_adam,
    "SGD": parse_sgd,
    "Novograd": parse_novograd,
    "Shampoo": parse_shampoo,
    "Average": _parse_average,
    "Batched": _parse_batched,
    "Composite": _parse_composite,
    "Ema": _parse_ema,
    "ExponentialDecay": _parse_exponential_decay,
    "Lookahead": _parse_lookahead,
}
