"""Usual optax recipes, for a table of over 100 rows beside small dense weights."""

import jax
import optax
from optax import contrib

WARM = optax.warmup_cosine_decay_schedule(0, 0.1, 2, 10)
CLIP, ADAM, SGD = optax.clip_by_global_norm(1), optax.adam(0.1), optax.sgd(0.1)


def by_size(large, small):
    def labels(params):
        return jax.tree.map(lambda x: "large" if x.shape[0] > 100 else "small", params)

    return optax.partition({"large": large, "small": small}, labels)


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


_PLAIN = """
    sgd adam adamw nadam nadamw adagrad adadelta adamax adamaxw adabelief adan amsgrad lion radam
    rmsprop rprop sign_sgd yogi optimistic_adam_v2 novograd
"""
SPARSE = {name: getattr(optax, name)(0.1) for name in _PLAIN.split()} | {
    "momentum": optax.sgd(0.1, 0.9, nesterov=True),
    "ademamix": contrib.ademamix(0.1),
    "adopt": contrib.adopt(0.1),
    "schedule free": contrib.schedule_free_adamw(0.1),
    "clip, schedule, mask": optax.chain(CLIP, optax.adamw(WARM, mask=matrices)),
    "guard": optax.apply_if_finite(optax.chain(CLIP, ADAM), 3),
    "late guard": optax.chain(optax.scale(1 / 1024), optax.apply_if_finite(ADAM, 3)),
    "zero nans": optax.chain(optax.zero_nans(), ADAM),
    "clip": optax.chain(optax.clip(0.1), SGD),
    "block rms": optax.chain(optax.clip_by_block_rms(0.01), SGD),
    "unscale": optax.chain(optax.scale(1 / 1024), optax.adagrad(0.1)),
    "late schedule": optax.chain(optax.adam(1.0), optax.scale_by_schedule(WARM)),
    "ema": optax.chain(ADAM, optax.ema(0.9)),
    "nonnegative": optax.chain(SGD, optax.keep_params_nonnegative()),
    "centralize": optax.chain(optax.centralize(), SGD),
    "inject": optax.inject_hyperparams(optax.adamw)(learning_rate=WARM),
    "labels": by_size(optax.adagrad(0.1), ADAM),
    "frozen label": by_size(optax.set_to_zero(), ADAM),
    "lamb beside adam": by_size(ADAM, optax.lamb(0.1)),
    "plateau": optax.chain(ADAM, contrib.reduce_on_plateau(patience=1)),
}
WHOLE = {name: getattr(optax, name)(0.1) for name in "lamb lars adafactor fromage sm3".split()} | {
    "muon": contrib.muon(0.1),
    "prodigy": contrib.prodigy(),
    "adaptive clip": optax.chain(optax.adaptive_grad_clip(0.1), SGD),
    "noise": optax.noisy_sgd(0.1, key=0),
    "late clip": optax.chain(ADAM, CLIP),
}
