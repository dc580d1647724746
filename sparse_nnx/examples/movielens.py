"""Trains a recommender on MovieLens, or on your own ratings.

python -m sparse_nnx.examples.movielens [--ratings FILE] [--checkpoint_dir DIR]
"""

import dataclasses
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging
from flax import nnx

import sparse_nnx as snx
from sparse_nnx._types import BackendName, Combiner
from sparse_nnx.checkpoint import files
from sparse_nnx.kernels.registry import BACKENDS, resolve

try:
    import tqdm

    from sparse_nnx.examples import cache, data
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f'{error}. Run: pip install ".[examples]"') from error

if TYPE_CHECKING:
    import orbax.checkpoint as ocp

WIDTH = 32
BATCH = 1024
PENALTY = 0.1
BIAS_PENALTY = 0.02
RULE = snx.AdagradOptimizerSpec(0.05, initial_accumulator_value=1.0)


class Recommender(nnx.Module):
    """Predicts `mean + biases + user · (movie + its genres)`, in deviations of the ratings."""

    def __init__(
        self,
        ratings: data.Ratings,
        backend: BackendName,
        rngs: nnx.Rngs,
        dtype: str = "float32",
        **options: Any,
    ) -> None:
        options.setdefault("optimizer", RULE)

        def table(rows: int, combiner: Combiner = "none") -> snx.Embed:
            # The last column is the bias.
            return snx.Embed(
                rows,
                WIDTH + 1,
                combiner=combiner,
                embedding_init=jax.nn.initializers.normal(0.03),
                backend=backend,
                param_dtype=dtype,
                rngs=rngs,
                **options,
            )

        self.user = table(ratings.user_count)
        self.movie = table(len(ratings.titles))
        self.genre = table(max(1, int(ratings.genres.max()) + 1), "mean")
        self.offset = nnx.Param(jnp.zeros(()))

    def __call__(self, users: Any, movies: Any, genres: Any) -> tuple[jax.Array, jax.Array]:
        """The prediction for each pair, and the penalty on the rows that it used."""
        user, own = self.user(users), self.movie(movies)
        movie = own + self.genre(genres)
        score = (user * movie)[:, :WIDTH].sum(axis=1) + user[:, WIDTH] + movie[:, WIDTH]
        squares = user**2 + own**2
        penalty = PENALTY * squares[:, :WIDTH].sum(axis=1) + BIAS_PENALTY * squares[:, WIDTH]
        return self.offset[...] + score, penalty


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: Recommender, optimizer: snx.Optimizer, batch: Any) -> jax.Array:
    """One step. Returns the batch's sum of squared errors."""
    users, movies, genres, targets = batch

    def loss(model: Recommender) -> tuple[jax.Array, jax.Array]:
        prediction, penalty = model(users, movies, genres)
        errors = jnp.where(users >= 0, (prediction - targets) ** 2, 0.0)
        return (errors + penalty).sum() / 2, errors.sum()

    grads, errors = snx.grad(loss, has_aux=True)(model)
    optimizer.update(model, grads)
    return errors


def batches(ratings: data.Ratings, targets: np.ndarray, seed: Sequence[int]) -> Iterator[Any]:
    """One shuffled epoch. The last batch is padded, so that all have one shape."""
    order = np.random.default_rng(seed).permutation(len(ratings))
    for index in np.pad(order, (0, -len(order) % BATCH), constant_values=-1).reshape(-1, BATCH):
        users, movies = (
            np.where(index < 0, -1, ids[index]) for ids in (ratings.users, ratings.items)
        )
        yield (
            users,
            movies,
            np.where(index[:, None] < 0, -1, ratings.genres[movies]),
            targets[index],
        )


def biases_only(train: data.Ratings, test: data.Ratings) -> np.ndarray:
    """The baseline: regularized user and item biases, by alternating least squares."""
    mean, user, item = train.values.mean(), np.zeros(train.user_count), np.zeros(len(train.titles))

    def solve(ids: np.ndarray, others: np.ndarray, size: int) -> np.ndarray:
        return np.bincount(ids, train.values - mean - others, size) / (
            np.bincount(ids, None, size) + 4
        )

    for _ in range(20):
        item = solve(train.items, user[train.users], len(item))
        user = solve(train.users, item[train.items], len(user))
    return mean + user[test.users] + item[test.items]


def find_film(ratings: data.Ratings, text: str | None) -> int:
    """The most rated item whose title is, or else contains, `text`."""
    titles, counts = np.char.lower(ratings.titles), np.bincount(ratings.items)
    exact = titles == (text or "").lower()
    matches = exact if exact.any() else np.char.find(titles, (text or "").lower()) >= 0
    if not matches.any():
        raise ValueError(f"No title contains {text!r}. Pass another --film.")
    return int(np.argmax(counts * matches))


def often_rated(ratings: data.Ratings) -> np.ndarray:
    """Whether each item has enough ratings to trust its vector: 20, or fewer in a small file."""
    counts = np.bincount(ratings.items, minlength=len(ratings.titles))
    return counts >= min(20, np.quantile(counts, 0.9))


def neighbours(model: Recommender, ratings: data.Ratings, film: int, count: int = 5) -> list[str]:
    """The often rated films whose vectors are closest in angle."""
    vectors = np.asarray(model.movie.get_table().astype("float32") + model.genre(ratings.genres))[
        :, :WIDTH
    ]
    cosines = vectors @ vectors[film] / np.linalg.norm(vectors, axis=1)
    common = often_rated(ratings)
    return [str(ratings.titles[i]) for i in np.argsort(-cosines) if common[i] and i != film][:count]


def converted(model: Recommender, dtype: str) -> Recommender:
    """A copy of the model whose tables are stored in another type."""
    copy = nnx.clone(model)
    copy.user, copy.movie, copy.genre = (
        table.astype(getattr(jnp, dtype)) for table in (model.user, model.movie, model.genre)
    )
    return copy


def top_ten(model: Recommender, ratings: data.Ratings, user: int) -> list[str]:
    """The often rated films with the best predictions for a user, who has not rated them."""
    movies = model.movie(np.arange(len(ratings.titles))) + model.genre(ratings.genres)
    query = model.user(user).at[WIDTH].set(1.0)  # That picks up each film's bias.
    index = snx.Embed.from_weights(movies, optimizer=None, param_dtype=model.movie.param_dtype)
    _, ids = index.top_k(
        query, 10, exclude=ratings.items[ratings.users == user], allowed=often_rated(ratings)
    )
    return [str(ratings.titles[i]) for i in ids.tolist() if i >= 0]


@dataclasses.dataclass
class Run:
    """A trained model, and how it did."""

    model: Recommender
    rmse: float
    baseline_rmse: float
    examples_per_second: float | None


def _manager(folder: str) -> "ocp.CheckpointManager":
    """Keeps the last epoch, and saves in the background."""
    import orbax.checkpoint as ocp  # It is slow to import.

    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    return ocp.CheckpointManager(str(files.directory(folder)), options=options)


def _resume(manager: "ocp.CheckpointManager", progress: dict[str, Any]) -> dict[str, Any]:
    folder, step = manager.directory, manager.latest_step()

    def restore(like: dict[str, Any]) -> dict[str, Any]:
        if step is None:  # The directory is one that snx.save wrote.
            return snx.restore(folder, like)
        return manager.restore(step, args=snx.RestoreArgs(like))

    if step is None and not (folder / "manifest.json").exists():
        manager.save(0, args=snx.SaveArgs(progress))
        manager.wait_until_finished()  # So that an unusable directory fails before training.
        return progress
    saved = restore({"data": ""})
    if saved["data"] != progress["data"]:
        raise ValueError(
            f"{folder} holds a run on other ratings or another seed. Pass a new --checkpoint_dir."
        )
    progress = restore(progress)
    print(f"Resuming after epoch {progress['epoch']}")
    return progress


def train(
    ratings: data.Ratings,
    backend: BackendName = "auto",
    epochs: int = 30,
    seed: int = 0,
    checkpoint_dir: str | None = None,
    dtype: str = "float32",
    serve_dtype: str | None = None,
    **options: Any,
) -> Run:
    """Trains on 80% of the ratings, and tests on the rest. `options` go to each `Embed`."""
    seen, held_out = ratings.split(seed)
    mean, deviation = seen.values.mean(), seen.values.std() or 1.0
    model = Recommender(ratings, backend, nnx.Rngs(seed), dtype, **options)
    optimizer = snx.Optimizer(model, optax.adagrad(0.01))
    progress: dict[str, Any] = {
        "model": model,
        "optimizer": optimizer,
        "epoch": 0,
        "data": seen.fingerprint(),
    }
    manager = None if checkpoint_dir is None else _manager(checkpoint_dir)
    if manager is not None:
        progress = _resume(manager, progress)
        model, optimizer = progress["model"], progress["optimizer"]
        if progress["epoch"] >= epochs > 0:
            print(f"Nothing to train: pass --epochs above {progress['epoch']} to go on")
    seconds = []
    bar = tqdm.trange(progress["epoch"], epochs, unit="epoch")
    for epoch in bar:
        start = time.perf_counter()
        shuffled = batches(seen, (seen.values - mean) / deviation, (seed, epoch))
        errors = np.sum(jax.device_get([train_step(model, optimizer, batch) for batch in shuffled]))
        seconds.append(time.perf_counter() - start)
        bar.set_postfix_str(f"training RMSE {deviation * np.sqrt(errors / len(seen)):.3f}")
        if manager is not None:
            manager.save(epoch + 1, args=snx.SaveArgs(progress | {"epoch": epoch + 1}))
    if manager is not None:
        manager.close()

    def rmse(predictions: Any) -> float:
        clipped = np.clip(predictions, seen.values.min(), seen.values.max())
        return float(np.sqrt(np.mean((clipped - held_out.values) ** 2)))

    model = converted(model, serve_dtype) if serve_dtype else model
    scores, _ = nnx.jit(Recommender.__call__)(
        model, held_out.users, held_out.items, ratings.genres[held_out.items]
    )
    speed = len(seen) / float(np.median(seconds[1:] or seconds)) if seconds else None
    return Run(
        model, rmse(mean + deviation * np.asarray(scores)), rmse(biases_only(seen, held_out)), speed
    )


def main(argv: Sequence[str]) -> None:
    if argv[1:]:
        raise app.UsageError(
            f"Unexpected argument {argv[1]!r}. To train on a file, pass --ratings."
        )
    options = flags.FLAGS
    cache.keep_compiled_programs()
    try:
        ratings = data.from_file(options.ratings) if options.ratings else data.movielens()
        film = find_film(ratings, options.film or (None if options.ratings else "Toy Story"))
        print(f"Data: {options.ratings}" if options.ratings else data.CREDIT)
        print(
            f"{len(ratings):,} ratings, {len(ratings.titles):,} items, {ratings.user_count:,} users"
        )
        run = train(
            ratings,
            options.backend,
            options.epochs,
            options.seed,
            options.checkpoint_dir,
            options.dtype,
            options.serve_dtype,
        )
    except (ValueError, OSError, RuntimeError) as error:
        sys.exit(f"Error: {error}")
    print(f"Backend: {resolve(options.backend, jax.default_backend())}")
    if run.examples_per_second:
        print(f"Speed: {run.examples_per_second:,.0f} examples per second")
    print(f"Held-out RMSE: {run.rmse:.4f} (biases only: {run.baseline_rmse:.4f})")
    print(f"Nearest to {ratings.titles[film]}:", *neighbours(run.model, ratings, film), sep="\n  ")
    print("Top ten for the first user:", *top_ten(run.model, ratings, 0), sep="\n  ")


if __name__ == "__main__":
    flags.DEFINE_enum("backend", "auto", BACKENDS, "The kernels to train through.")
    flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16"], "The type to train tables in.")
    flags.DEFINE_enum("serve_dtype", None, ["bfloat16", "int8", "int4"], "The type to evaluate in.")
    flags.DEFINE_string("ratings", None, "A file of user, item, rating and optional timestamp.")
    flags.DEFINE_string("checkpoint_dir", None, "Save here after each epoch, and resume from it.")
    flags.DEFINE_integer("epochs", 30, "Passes over the ratings, resumed ones included.", 0)
    flags.DEFINE_integer("seed", 0, "Decides the split, the initial values and the order.", 0)
    flags.DEFINE_string("film", None, "Show the neighbours of the title that contains this text.")
    logging.set_verbosity(logging.WARNING)  # Orbax logs dozens of lines a save.
    app.run(main)
