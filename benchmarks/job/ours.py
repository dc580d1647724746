"""Our side: the ranking example's own model, batches and step."""

import pathlib

import jax
import numpy as np
import optax
from flax import nnx

import sparse_nnx as snx
from benchmarks.job import workload
from sparse_nnx.examples import cache, ranking


class Ours:
    def __init__(self, job):
        jax.config.update("jax_compilation_cache_dir", job["cache"])
        cache.keep_compiled_programs()
        weeks = [pathlib.Path(x) for x in job["weeks"]]
        self.task = ranking.Task(weeks, job["label"], job["ids"], job["capacities"], job["dense"])
        self.model = ranking.Ranker(self.task, None, nnx.Rngs(job["seed"]))
        self.optimizer = snx.Optimizer(self.model, optax.adam(job["dense_rate"]))

    def batches(self, week, seed):
        return self.task.batches(week, None, seed)

    def train(self, batch):
        self.model, self.optimizer = ranking.train_step(self.model, self.optimizer, batch)
        return int(batch[2].sum())

    def wait(self):
        jax.block_until_ready(self.model)

    def score(self, batch):
        inputs, columns, mask = batch
        scores = np.asarray(ranking.predict(self.model, inputs, columns))
        return columns[self.task.label][mask], scores[mask]


if __name__ == "__main__":
    workload.run(Ours)
