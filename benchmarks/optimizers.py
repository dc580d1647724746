"""Compares the rules: bytes a row, the time of a step, and the examples' results.

python -m benchmarks.optimizers [--seeds 3] [--rules Adam,SGD]
"""

import collections

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import sparse_nnx as snx
from benchmarks.common import report
from benchmarks.common.timing import in_turns
from benchmarks.common.workloads import WORKLOADS
from benchmarks.operations import training
from benchmarks.step.jax_peers import features_of
from sparse_nnx.examples import data, movielens, next_item

HALF = {"dtype": jnp.bfloat16, "slot_dtype": jnp.bfloat16}
# Each rule, given its rate, with the rates for the two examples and the table's options.
RULES = {
    "SGD": (snx.SGDOptimizerSpec, 0.003, 10.0, {}),
    "Row-wise Adagrad": (snx.RowwiseAdagradOptimizerSpec, 0.02, 0.05, {}),
    "Adagrad": (snx.AdagradOptimizerSpec, 0.03, 3.0, {}),
    "Row-wise Adam": (snx.RowwiseAdamOptimizerSpec, 0.002, 0.005, {}),
    "Adam": (snx.AdamOptimizerSpec, 0.002, 0.005, {}),
    "Adam with `row_steps`": (lambda x: snx.AdamOptimizerSpec(x, row_steps=True), 0.002, 0.005, {}),
    "Adam in 16 bits": (snx.AdamOptimizerSpec, 0.002, None, HALF),
    "LAMB": (snx.LambOptimizerSpec, 0.01, None, {}),
    "LARS": (snx.LarsOptimizerSpec, 2.0, None, {}),
}
flags.DEFINE_list("rules", list(RULES), "Which to compare.")
flags.DEFINE_integer("seeds", 1, "How many runs of each example to average.")
flags.DEFINE_bool("next_item", True, "Also train the second example, which takes a minute a run.")


def step_and_bytes(rule, fields):
    workload = WORKLOADS["64x4096x20-zipf"]
    tables = snx.EmbeddingTables.init(jax.random.key(0), features_of(workload, rule, **fields))
    both = tables, snx.OptimizerState.init(tables)
    return training(workload, both), sum(x.nbytes for x in jax.tree.leaves(both)) / workload.rows[0]


def recall(rule, seed):
    events = data.events(None)
    histories, targets = next_item.split(
        events["user"].factorize()[0], np.asarray(snx.as_keys(events["item"]))
    )
    ((model, _),) = collections.deque(next_item.train(histories, seed=seed, rule=rule), 1)
    return next_item.recall_and_ndcg(
        next_item.recommend(next_item.for_serving(model), histories), targets
    )[0]


def main(_):
    chosen, seeds = {name: RULES[name] for name in flags.FLAGS.rules}, range(flags.FLAGS.seeds)
    steps, sizes = zip(
        *(step_and_bytes(make(0.01), fields) for make, *_, fields in chosen.values()), strict=True
    )
    times, ratings, rows = in_turns(*steps), data.movielens(), []
    del steps
    for (name, (make, first, second, fields)), size, time in zip(
        chosen.items(), sizes, times, strict=True
    ):
        rmse = np.mean(
            [movielens.train(ratings, seed=x, optimizer=make(first), **fields).rmse for x in seeds]
        )
        found = (
            f"{np.mean([recall(make(second), x) for x in seeds]):.3f}"
            if second and flags.FLAGS.next_item
            else ""
        )
        rows.append([name, f"{size:.0f}", f"{time:.2f}", f"{rmse:.4f}", found])
    print(report.markdown(["rule", "bytes a row of 64", "ms a step", "RMSE", "Recall@10"], rows))


if __name__ == "__main__":
    app.run(main)
