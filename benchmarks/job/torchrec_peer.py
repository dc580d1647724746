"""The same job in TorchRec. It runs in a Python that has TorchRec and Arrow.

It uses the unsharded modules, which spare one process the cost of `DistributedModelParallel`.
"""

import concurrent.futures
import zlib

import numpy as np
import pyarrow
import torch
import torchrec
from pyarrow import compute, parquet
from torch import nn
from torchrec.modules import mc_modules
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

from benchmarks.job import workload

CPU = torch.device("cpu")


def keys_of(column):
    """A column without nulls as int64. Each distinct text is hashed once."""
    if pyarrow.types.is_primitive(column.type):
        return column.to_numpy().astype(np.int64)
    coded = column.dictionary_encode()
    hashes = [zlib.crc32(text.encode()) for text in coded.dictionary.to_pylist()]
    return np.array(hashes, np.int64)[coded.indices.to_numpy()]


def bags_of(column):
    """Keys, lengths and weights. FBGEMM weights only sums, so the weights hold the mean."""
    if not pyarrow.types.is_map(column.type):
        keys = keys_of(column.drop_null())
        lengths = column.is_valid().to_numpy(zero_copy_only=False).astype(np.int64)
        return keys, lengths, np.ones(len(keys), np.float32)
    pairs = pyarrow.struct([column.type.key_field, column.type.item_field])
    lists = column.cast(pyarrow.list_(pyarrow.field("pairs", pairs)))
    lengths = compute.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    keys, weights = lists.flatten().flatten()
    weights, bags = weights.to_numpy(), np.repeat(np.arange(len(lengths)), lengths)
    return keys_of(keys), lengths, (weights / np.bincount(bags, weights)[bags]).astype(np.float32)


def read_week(job, names, week, seed):
    """A file's batches, decoded a whole column at a time."""
    table = parquet.read_table(job["weeks"][week])
    if seed is not None:
        table = table.take(np.random.default_rng(seed).permutation(len(table)))
    bags = [bags_of(table[name].combine_chunks()) for name in names]
    offsets = [np.append(0, lengths.cumsum()) for _, lengths, _ in bags]
    dense = torch.tensor(np.stack([table[name].to_numpy() for name in job["dense"]], axis=1))
    labels = torch.tensor(table[job["label"]].to_numpy().astype(np.float32))
    batches = []
    for start in range(0, len(table), job["batch"]):
        rows = slice(start, min(start + job["batch"], len(table)))
        spans = [slice(x[rows.start], x[rows.stop]) for x in offsets]
        own = [(k[at], n[rows], w[at]) for (k, n, w), at in zip(bags, spans, strict=True)]
        keys, lengths, weights = (
            torch.from_numpy(np.concatenate(x)) for x in zip(*own, strict=True)
        )
        sizes = [int(x.stop - x.start) for x in spans]
        features = torchrec.KeyedJaggedTensor(names, keys, weights, lengths, length_per_key=sizes)
        batches.append((features, dense[rows], labels[rows]))
    return batches


class Ranker(nn.Module):
    """`sparse_nnx.examples.ranking.Ranker`, whose weights start with the same variances."""

    def __init__(self, job):
        super().__init__()
        tables = [
            torchrec.EmbeddingBagConfig(
                rows + 1,  # The last row is for the ids that have none yet.
                job["width"],
                name,
                feature_names=[x for x in job["ids"] if x.removesuffix("_history") == name],
            )
            for name, rows in job["capacities"].items()
        ]
        self.names = [name for table in tables for name in table.feature_names]
        collisions = {
            x.name: mc_modules.MCHManagedCollisionModule(
                x.num_embeddings, CPU, mc_modules.LRU_EvictionPolicy(), job["eviction_interval"]
            )
            for x in tables
        }
        self.collisions = mc_modules.ManagedCollisionCollection(collisions, tables)
        self.bags = FusedEmbeddingBagCollection(
            tables, torchrec.optim.RowWiseAdagrad, {"lr": job["table_rate"]}, True, CPU
        )
        for weights in self.bags.state_dict().values():
            weights.normal_(std=0.02)
        size = job["width"] * len(self.names) + len(job["dense"])
        self.down = nn.ModuleList(nn.Linear(size, 32, bias=False) for _ in range(2))
        self.up = nn.ModuleList(nn.Linear(32, size) for _ in range(2))
        self.hidden, self.head = nn.Linear(size, 64), nn.Linear(64, 1)
        self.layers = [*self.down, *self.up, self.hidden, self.head]
        for layer in self.layers:
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

    def forward(self, features, dense):
        rows = self.bags(self.collisions(features)).values()
        first = x = torch.cat([rows, torch.asinh(dense) / 4], dim=1)
        for down, up in zip(self.down, self.up, strict=True):
            x = first * up(down(x)) + x
        return self.head(torch.relu(self.hidden(x)))[:, 0]


class TorchRec:
    def __init__(self, job):
        torch.manual_seed(job["seed"])
        self.job, self.model = job, Ranker(job)
        dense = [x for layer in self.model.layers for x in layer.parameters()]
        self.optimizer = torch.optim.Adam(dense, job["dense_rate"], fused=True)
        self.reader, self.ahead = concurrent.futures.ThreadPoolExecutor(1), {}

    def batches(self, week, seed):
        """While a week trains, a thread reads the next."""
        names = self.model.names
        own = self.ahead.pop((week, seed), None)
        batches = own.result() if own else read_week(self.job, names, week, seed)
        if seed is not None and week + 2 + self.job["label_delay"] < len(self.job["weeks"]):
            following = week + 1, seed + 1
            self.ahead[following] = self.reader.submit(read_week, self.job, names, *following)
        return batches

    def train(self, batch):
        features, dense, labels = batch
        if not self.model.training:
            self.model.train()
        logits = self.model(features, dense)
        self.optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum").backward()
        self.optimizer.step()
        return len(labels)

    def wait(self):
        pass

    @torch.no_grad()
    def score(self, batch):
        features, dense, labels = batch
        if self.model.training:
            self.model.eval()
        return labels.numpy(), self.model(features, dense).numpy()


if __name__ == "__main__":
    workload.run(TorchRec)
