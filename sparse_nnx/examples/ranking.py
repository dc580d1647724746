"""Trains a DCN-v2 ranker week by week, on grocery purchases or on your own files.

python -m sparse_nnx.examples.ranking [--run_dir DIR] [--devices N]
python -m sparse_nnx.examples.ranking --data DIR --label click --ids user,item --dense price
"""

import dataclasses
import pathlib
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags
from flax import nnx
from jax.sharding import Mesh

import sparse_nnx as snx
from sparse_nnx.examples import cache

try:
    import pandas as pd
    import tqdm

    from sparse_nnx.examples import purchases
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f'{error}. Run: pip install ".[examples]"') from error

WIDTH = 16
BATCH = 512
RULE = snx.RowwiseAdagradOptimizerSpec(0.03)
DENSE_RATE = 2e-3
SCORES = ["model", "int8 copy", "baseline"]


@dataclasses.dataclass(frozen=True)
class Task:
    """What to learn, and from which files.

    Attributes:
      periods: a file or a folder for each day or week, in order.
      ids: the columns of raw ids, or of lists of them. `x_history` shares the table of `x`.
      capacities: the rows of each table.
      dense: the columns of numbers. The first one, by itself, is the baseline.
      label_delay: how many periods pass before a period's labels are known.
    """

    periods: Sequence[pathlib.Path]
    label: str
    ids: Sequence[str]
    capacities: Mapping[str, int]
    dense: Sequence[str]
    label_delay: int = 0

    def features(self) -> list[snx.FeatureSpec]:
        settings: dict[str, Any] = {
            "embedding_dim": WIDTH,
            "optimizer": RULE,
            "initializer": nnx.initializers.normal(0.02),
            "combiner": "mean",
            "keyed": True,
            "track_changes": True,
        }
        tables = {
            name: snx.TableSpec(name=name, vocabulary_size=rows, **settings)
            for name, rows in self.capacities.items()
        }
        return [
            snx.FeatureSpec(name=name, table_spec=tables[name.removesuffix("_history")])
            for name in self.ids
        ]

    def batches(self, period: int, mesh: Mesh | None, seed: int | None = None) -> Any:
        return snx.batches(
            self.periods[period],
            self.features(),
            batch_size=BATCH,
            max_ids=16 * BATCH,
            columns=[self.label, *self.dense],
            seed=seed,
            mesh=mesh,
        )


def groceries(folder: pathlib.Path) -> Task:
    weeks = purchases.weeks_in(folder)
    columns = purchases.LABEL, purchases.IDS, purchases.CAPACITIES, purchases.DENSE
    return Task(weeks, *columns, purchases.LABEL_DELAY)


class Ranker(nnx.Module):
    """DCN-v2 (Wang et al., 2021): two low-rank cross layers, and then a small MLP."""

    def __init__(self, task: Task, mesh: Mesh | None, rngs: nnx.Rngs) -> None:
        self.ids, self.dense, self.label = tuple(task.ids), tuple(task.dense), task.label
        self.embed = snx.EmbedCollection(task.features(), mesh=mesh, rngs=rngs)
        size = WIDTH * len(task.ids) + len(task.dense)
        self.down = nnx.List(nnx.Linear(size, 32, use_bias=False, rngs=rngs) for _ in range(2))
        self.up = nnx.List(nnx.Linear(32, size, rngs=rngs) for _ in range(2))
        self.hidden = nnx.Linear(size, 64, rngs=rngs)
        self.head = nnx.Linear(64, 1, rngs=rngs)

    def __call__(self, inputs: Mapping[str, Any], columns: Mapping[str, jax.Array]) -> jax.Array:
        """A logit for each example."""
        rows = self.embed(inputs)
        dense = [jnp.arcsinh(columns[name][:, None] * 1.0) / 4 for name in self.dense]
        first = x = jnp.concatenate([*(rows[name] for name in self.ids), *dense], axis=1)
        for down, up in zip(self.down, self.up, strict=True):
            x = first * up(down(x)) + x
        return self.head(nnx.relu(self.hidden(x)))[:, 0]


@jax.jit(donate_argnums=(0, 1))
def train_step(model: Ranker, optimizer: snx.Optimizer, batch: Any) -> tuple[Ranker, snx.Optimizer]:
    """Gives the new model and optimizer, as `jax.jit` needs. `nnx.jit` is slower to call."""
    inputs, columns, mask = batch
    optimizer.admit(model.embed, inputs)

    def loss(model: Ranker) -> jax.Array:
        logits, labels = model(inputs, columns), columns[model.label]
        return optax.sigmoid_binary_cross_entropy(logits, labels).sum(where=mask)

    optimizer.update(model, snx.grad(loss)(model))
    return model, optimizer


predict = jax.jit(Ranker.__call__)


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a positive example scores above a negative one. Ties count half."""
    ranks = pd.Series(scores, dtype=float).rank().to_numpy()[labels > 0]
    pairs = len(ranks) * (len(labels) - len(ranks))
    return (ranks.sum() - len(ranks) * (len(ranks) + 1) / 2) / pairs if pairs else np.nan


def evaluate(task: Task, period: int, models: Sequence[Ranker], mesh: Mesh | None) -> list[float]:
    """The AUC of each model on a period, and then the baseline's."""
    results = []
    for inputs, columns, mask in task.batches(period, mesh):
        scores = [predict(model, inputs, columns) for model in models]
        baseline = columns[task.dense[0]] if task.dense else mask
        results.append([mask, columns[task.label], *scores, baseline])
    if not results:
        return [np.nan] * (len(models) + 1)
    mask, labels, *rankings = map(np.concatenate, zip(*jax.device_get(results), strict=True))
    return [auc(labels[mask], x[mask]) for x in rankings]


def train(
    task: Task, run_dir: pathlib.Path, mesh: Mesh | None = None, save_every: int = 500
) -> pd.DataFrame:
    """Trains, or resumes from `run_dir`. Returns the AUCs on each period, before training on it."""
    ahead = task.label_delay + 1  # The newest labels are this far behind the period to predict.
    if len(task.periods) <= ahead:
        raise ValueError(f"It takes {ahead + 1} periods to train and test. Give more files.")
    with jax.set_mesh(mesh):  # Dense arrays that started off the mesh would compile the step twice.
        model = Ranker(task, mesh, nnx.Rngs(0))
        optimizer = snx.Optimizer(model, optax.adam(DENSE_RATE))
    run: dict[str, Any] = {
        "model": model,
        "optimizer": optimizer,
        "period": 0,
        "position": iter(task.batches(0, mesh, seed=0)).get_state(),
    }
    checkpoint, delta, report = run_dir / "checkpoint", run_dir / "delta", run_dir / "aucs.csv"
    if (checkpoint / "manifest.json").exists():
        run = snx.restore(checkpoint, run)
        if run["period"] + ahead >= len(task.periods):
            raise ValueError(f"{run_dir} has a run past these periods. Pass a new --run_dir.")
        print(f"Resuming in {task.periods[run['period']].name}")
    model, optimizer, first = run["model"], run["optimizer"], run["period"]
    step = shipped = int(optimizer.step[...])
    serving = nnx.clone(model, arrays=True)
    serving.embed = serving.embed.astype(jnp.int8)
    aucs = pd.read_csv(report, index_col=0) if report.exists() else pd.DataFrame(columns=SCORES)

    def save() -> None:
        position = {"period": period, "position": batches.get_state()}
        snx.save(checkpoint, {"model": model, "optimizer": optimizer, **position})

    bar = tqdm.trange(first, len(task.periods) - ahead, unit="period")
    for period in bar:
        batches = iter(task.batches(period, mesh, seed=period))
        if period == first:
            batches.set_state(run["position"])
        for batch in batches:
            model, optimizer = train_step(model, optimizer, batch)
            step += 1
            if step % save_every == 0:
                save()
        snx.save_delta(delta, model, optimizer, since=shipped)
        serving, shipped = snx.apply_delta(delta, serving, at=shipped)
        aucs.loc[period + ahead] = evaluate(task, period + ahead, [model, serving], mesh)
        aucs.to_csv(report)
        bar.set_postfix_str(f"next AUC {aucs.model[period + ahead]:.3f}")
    save()
    return aucs


def own_task(options: flags.FlagValues) -> Task:
    if not (options.label and options.ids):
        raise ValueError("With --data, name the columns: --label, --ids and perhaps --dense.")
    periods = sorted(pathlib.Path(options.data).expanduser().glob("[!._]*"))
    capacities = {name.removesuffix("_history"): options.capacity for name in options.ids}
    return Task(periods, options.label, options.ids, capacities, options.dense)


def main(argv: Sequence[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}. To train on files, pass --data.")
    options, mesh = flags.FLAGS, None
    run_dir = pathlib.Path(options.run_dir or tempfile.mkdtemp(prefix="ranking-"))
    cache.keep_compiled_programs()
    try:
        if options.devices > 1:
            jax.config.update("jax_num_cpu_devices", options.devices)
            mesh = jax.make_mesh((options.devices,), ("x",), (jax.sharding.AxisType.Auto,))
        print(f"Data: {options.data}" if options.data else purchases.CREDIT)
        task = own_task(options) if options.data else groceries(cache.FOLDER)
        task = dataclasses.replace(task, periods=task.periods[: options.periods])
        aucs = train(task, run_dir, mesh)
    except (ValueError, TypeError, OSError) as error:
        sys.exit(f"Error: {error}")
    recent = aucs.tail(4).mean()
    print("AUC on the last periods:", ", ".join(f"{k} {x:.4f}" for k, x in recent.items()))
    axes = aucs.plot(xlabel="period", ylabel="AUC, before training on it", style=["-", ":", "-"])
    axes.figure.savefig(run_dir / "auc.png")
    print(f"The plot, the checkpoint and the last delta are in {run_dir}")


if __name__ == "__main__":
    flags.DEFINE_string("run_dir", None, "Save here, and resume from here.")
    flags.DEFINE_integer("devices", 1, "Shard the tables and the batch over this many.", 1)
    flags.DEFINE_integer("periods", None, "Use only the first ones.", 1)
    flags.DEFINE_string("data", None, "A folder with a file or a folder for each period.")
    flags.DEFINE_string("label", None, "With --data: the column of zeros and ones to predict.")
    flags.DEFINE_list("ids", [], "With --data: the columns of ids, or of lists of them.")
    flags.DEFINE_list("dense", [], "With --data: the columns of numbers.")
    flags.DEFINE_integer("capacity", 100_000, "With --data: the rows of each table.", 1)
    app.run(main)
