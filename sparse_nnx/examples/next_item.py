"""Trains a model that retrieves each user's next item, on MovieLens or on your own events.

python -m sparse_nnx.examples.next_item [--events FILE]

The model is a small causal transformer after SASRec (Kang and McAuley, 2018).
"""

import sys
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from flax import nnx

import sparse_nnx as snx
from sparse_nnx.examples import cache, data

WIDTH = 64
WINDOW = 32  # How many of a user's latest items the model sees.
BATCH = 64
NEGATIVES = 512
EPOCHS = 15
K = 10
RULE = snx.RowwiseAdagradOptimizerSpec(0.05)


class NextItem(nnx.Module):
    """Turns each prefix of a history into a query. One table embeds the items and scores them."""

    def __init__(self, capacity: int, rule: snx.OptimizerSpec, rngs: nnx.Rngs) -> None:
        small = nnx.initializers.normal(0.02)
        self.items = snx.KeyedEmbed(
            capacity, WIDTH, optimizer=rule, embedding_init=small, rngs=rngs
        )
        self.positions = nnx.Param(small(rngs.params(), (1, WINDOW, WIDTH)))
        self.attention = nnx.MultiHeadAttention(2, WIDTH, decode=False, rngs=rngs)
        self.mlp = nnx.Sequential(
            nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.relu, nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        )
        self.norms = nnx.List([nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(3)])
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, history: snx.Keys) -> jax.Array:
        """`[users, WINDOW, WIDTH]`, for histories that are padded at their start."""
        mask = nnx.make_causal_mask(history.low, dtype=jnp.bool) & (history != -1)[:, None, None, :]
        x = self.dropout(self.items(history) * WIDTH**0.5 + self.positions[...])
        x += self.dropout(self.attention(self.norms[0](x), mask=mask))
        x += self.dropout(self.mlp(self.norms[1](x)))
        return self.norms[2](x)


@nnx.jit(donate_argnums=(0, 1))
def train_step(
    model: NextItem, optimizer: snx.Optimizer, window: snx.Keys, key: jax.Array
) -> jax.Array:
    """One step of sampled softmax, in which each item of a window predicts the one after it."""
    optimizer.admit(model.items, window)
    history, targets = window[:, :-1], window[:, 1:, None]
    negatives, is_real = model.items.sample(key, (NEGATIVES,)), history != -1

    def loss(model: NextItem) -> jax.Array:
        queries = model(history)
        positive, negative = (model.items.attend(queries, x) for x in (targets, negatives))
        logits = jnp.concatenate(
            [positive, jnp.where(targets == negatives, -jnp.inf, negative)], -1
        )
        return -jax.nn.log_softmax(logits)[..., 0].mean(where=is_real)

    value, grads = snx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


def padded(histories: Sequence[np.ndarray], length: int) -> snx.Keys:
    """The latest items of each history, with padding before them."""
    ends = (x[-length:] for x in histories)
    return snx.as_keys(
        np.stack([np.pad(x, (length - len(x), 0), constant_values=-1) for x in ends])
    )


def batches(histories: Sequence[np.ndarray], rng: np.random.Generator) -> Iterator[snx.Keys]:
    """One epoch. Each history is cut into windows, at places that differ from epoch to epoch."""
    windows = padded(
        [x[:end] for x in histories for end in range(len(x) + rng.integers(WINDOW), 1, -WINDOW)],
        WINDOW + 1,
    )
    order = np.resize(rng.permutation(len(windows)), (-(-len(windows) // BATCH), BATCH))
    return (windows[index] for index in order)


def train(
    histories: Sequence[np.ndarray],
    epochs: int = EPOCHS,
    seed: int = 0,
    rule: snx.OptimizerSpec = RULE,
) -> Iterator[tuple[NextItem, float]]:
    """Gives the model and its mean loss after each epoch."""
    distinct = len(np.unique(np.concatenate(histories)))
    model = NextItem(distinct * 3 // 2, rule, nnx.Rngs(seed))
    optimizer = snx.Optimizer(model, optax.adam(0.003))
    rng = np.random.default_rng(seed)
    rngs = nnx.Rngs(seed + 1)
    for _ in range(epochs):
        losses = [
            train_step(model, optimizer, window, rngs()) for window in batches(histories, rng)
        ]
        yield model, float(np.mean(losses))


def for_serving(model: NextItem) -> NextItem:
    """A copy without dropout, whose table is int8."""
    served = nnx.clone(model)
    served.items = model.items.astype(jnp.int8)
    served.eval()
    return served


@jax.jit
def _retrieve(model: NextItem, latest: snx.Keys, seen: snx.RaggedBags) -> snx.Keys | np.ndarray:
    _, rows = model.items.top_k(model(latest)[:, -1], K, exclude=seen)
    return model.items.keys_of(rows)


def recommend(model: NextItem, histories: Sequence[np.ndarray]) -> np.ndarray:
    """`[users, K]`: the keys of the best items, among all that each user has not seen."""
    seen = snx.RaggedBags(
        snx.as_keys(np.concatenate(histories)), np.cumsum([0, *map(len, histories)])
    )
    return np.asarray(_retrieve(model, padded(histories, WINDOW), seen))


def most_popular(histories: Sequence[np.ndarray], k: int = K) -> np.ndarray:
    """The baseline: the same for the items that most users have."""
    items, counts = np.unique(np.concatenate(histories), return_counts=True)
    ranked = np.pad(items[np.argsort(-counts, kind="stable")], (0, k), constant_values=-1)
    return np.stack([(top := ranked[: k + len(x)])[~np.isin(top, x)][:k] for x in histories])


def recall_and_ndcg(recommended: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    hits = recommended == targets[:, None]
    return float(hits.sum(1).mean()), float(
        (hits / np.log2(np.arange(hits.shape[1]) + 2)).sum(1).mean()
    )


def split(
    users: np.ndarray, keys: np.ndarray, validates: bool = False
) -> tuple[list[np.ndarray], np.ndarray]:
    """Each user's history, and the item to predict: the last or, to validate, the last but one.

    Users with fewer than four items are left out.
    """
    order = np.argsort(users, kind="stable")
    starts = np.unique(users[order], return_index=True)[1]
    whole = [x[: len(x) - validates] for x in np.split(keys[order], starts[1:]) if len(x) >= 4]
    if not whole:
        raise ValueError("No user has four different items, which training and testing need.")
    return [x[:-1] for x in whole], np.array([x[-1] for x in whole])


def main(argv: Sequence[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}. To train on a file, pass --events.")
    options = flags.FLAGS
    cache.keep_compiled_programs()
    try:
        events = data.events(options.events)
        keys = np.asarray(snx.as_keys(events["item"]))
        histories, targets = split(events["user"].factorize()[0], keys, options.validate)
    except (ValueError, OSError) as error:
        sys.exit(f"Error: {error}")
    print(f"Data: {options.events}" if options.events else data.CREDIT)
    print(f"{len(events):,} events, {len(set(keys)):,} items, {len(histories):,} users")
    for epoch, (model, loss) in enumerate(train(histories, options.epochs, options.seed), 1):  # noqa: B007
        print(f"\rEpoch {epoch}: loss {loss:.3f}", end="", file=sys.stderr, flush=True)
    print(file=sys.stderr)
    found = recommend(for_serving(model), histories)
    ours, baseline = (recall_and_ndcg(x, targets) for x in (found, most_popular(histories)))
    for name, own, other in zip(("Recall", "NDCG"), ours, baseline, strict=True):
        print(f"{name}@{K}: {own:.4f} (most popular: {other:.4f})")
    titles = dict(zip(keys, events["title"], strict=True))
    print(
        f"After {titles[histories[0][-1]]}:", *(titles[x] for x in found[0] if x != -1), sep="\n  "
    )


if __name__ == "__main__":
    flags.DEFINE_string("events", None, "A file of user, item and time, with or without ratings.")
    flags.DEFINE_integer("epochs", EPOCHS, "Passes over the events.", 1)
    flags.DEFINE_integer("seed", 0, "Decides the initial values, the windows and the negatives.", 0)
    flags.DEFINE_bool(
        "validate", False, "Test on each user's last item but one, to choose settings."
    )
    app.run(main)
