"""The optimizers that move weights, with tiny-cuda-nn's keys and defaults."""

import math

from ngpnet.jit.declarations import pack
from ngpnet.optimizers.state import SETTLED, Array, Reader, Stage, decay_of

_GRADIENTS = Array("gradients", outlives_step=False)
_FIRST_MOMENTS, _SECOND_MOMENTS = Array("first_moments"), Array("second_moments")
_MOMENTS = Array("moments", members=(_FIRST_MOMENTS.name, _SECOND_MOMENTS.name))

LARGEST_GRADIENT = 2.0**63  # an infinite square would stay in Adam's second moment for ever


def parse_adam(keys: Reader) -> Stage:
    rate = _learning_rate(keys)
    betas = keys.beta("beta1", 0.9), keys.beta("beta2", 0.999)
    settings = pack(
        "AdamSettings",
        beta1=betas[0],
        beta2=betas[1],
        beta1_decay=decay_of(betas[0]),
        beta2_decay=decay_of(betas[1]),
        epsilon=keys.number("epsilon", 1e-8),
        decay=_weight_decay(keys),
        largest_gradient=min(_bound(keys, "gradient_clipping_magnitude"), LARGEST_GRADIENT),
        largest_weight=_bound(keys, "clipping_magnitude"),
        adabound=keys.flag("adabound", False),
        network=_adam_for_network(keys),
        tables=_adam_for_tables(keys),
    )
    # A step count matters only until both bias corrections reach 1, and may saturate after that.
    bits = 16 if decay_of(max(betas)) * (2**16 - 1) >= SETTLED else 32
    counts = Array("counts", f"uint{bits}")
    return keys.stage(rate, settings, _MOMENTS, counts, types=(f"u{bits}",))


def _adam_for_network(keys: Reader) -> bytes:
    moves, l2 = keys.flag("optimize_matrix_params", True), keys.number("l2_reg", 1e-8)
    return pack("AdamClass", rate_factor=1, l2_reg=l2, moves=moves, moves_without_gradient=moves)


def _adam_for_tables(keys: Reader) -> bytes:
    moves = keys.flag("optimize_non_matrix_params", True)
    skips_zeros = keys.flag("skip_zero_grad_non_matrix_params", True)
    return pack(
        "AdamClass",
        rate_factor=keys.number("non_matrix_learning_rate_factor", 1),
        l2_reg=keys.number("non_matrix_l2_reg", 0),
        moves=moves,
        moves_without_gradient=moves and not skips_zeros,
    )


def parse_sgd(keys: Reader) -> Stage:
    return keys.stage(_learning_rate(keys), pack("SGDSettings", l2_reg=keys.number("l2_reg", 1e-8)))


def parse_novograd(keys: Reader) -> Stage:
    rate = _learning_rate(keys)
    settings = pack(
        "NovogradSettings",
        beta1=keys.beta("beta1", 0.9),
        beta2=keys.beta("beta2", 0.999),
        epsilon=keys.number("epsilon", 1e-8),
        decay=_weight_decay(keys),
    )
    return keys.stage(rate, settings, _GRADIENTS, _FIRST_MOMENTS)


def parse_shampoo(keys: Reader) -> Stage:
    rate = _learning_rate(keys)
    settings = pack(
        "ShampooSettings",
        beta1_decay=decay_of(keys.beta("beta1", 0.9)),
        beta2_decay=decay_of(keys.beta("beta2", 0.99)),
        statistics_decay=decay_of(keys.beta("beta3", 0.9)),
        direction_decay=decay_of(keys.beta("beta_shampoo", 0.9)),
        epsilon=keys.number("epsilon", 1e-8),
        identity=keys.number("identity", 0.01, high=1),
        l2_reg=keys.number("l2_reg", 1e-5),
        statistics_of_momentum=keys.flag("cg_on_momentum", True),
        keeps_norm=keys.flag("frobenius_normalization", True),
        decay=_weight_decay(keys),
    )
    return keys.stage(rate, settings, _GRADIENTS, _FIRST_MOMENTS, _SECOND_MOMENTS)


def _learning_rate(keys: Reader) -> float:
    return keys.number("learning_rate", 1e-3)


def _bound(keys: Reader, key: str) -> float:
    return keys.number(key, 0) or math.inf


def _weight_decay(keys: Reader) -> bytes:
    relative, absolute = keys.number("relative_decay", 0), keys.number("absolute_decay", 0)
    return pack("WeightDecay", relative=relative, absolute=absolute)
