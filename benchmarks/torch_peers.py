"""The contestants that run in PyTorch, usually from an environment of their own."""

import numpy as np
import torch

from benchmarks.workloads import EPSILON, PERIOD, RATE


class TorchContestant:
    def __init__(self, platform):
        if platform == "tpu" or (platform == "gpu" and not torch.cuda.is_available()):
            raise NotImplementedError(f"this PyTorch can't use the {platform}")
        self.device = torch.device("cuda" if platform == "gpu" else "cpu")
        self.facts = {"torch": torch.__version__}

    def tensor(self, array):
        return torch.from_numpy(array).to(self.device)

    def fill(self, weights, workload):
        pattern, whole = self.tensor(workload.pattern()), len(weights) // PERIOD * PERIOD
        weights.data[:whole].view(-1, *pattern.shape).copy_(pattern)
        weights.data[whole:] = pattern[: len(weights) - whole]

    def wait(self):
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def lookup(self, ids):
        with torch.no_grad():
            output = self.forward(ids)
        self.wait()
        return output


class Fbgemm(TorchContestant):
    """The table-batched embedding, with the optimizer fused into its backward pass."""

    def __init__(self, workload, optimizer, platform):
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

        super().__init__(platform)
        kinds = {"sgd": "EXACT_SGD", "adagrad": "EXACT_ADAGRAD", "rowwise": "EXACT_ROWWISE_ADAGRAD"}
        if optimizer not in kinds:
            raise NotImplementedError("Adam is compared with torch.optim.SparseAdam")
        where = (tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)
        if platform == "gpu":
            where = (tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA)
        self.module = tbe.SplitTableBatchedEmbeddingBagsCodegen(
            [(rows, workload.width, *where) for rows in workload.rows],
            optimizer=getattr(tbe.OptimType, kinds[optimizer]),
            learning_rate=RATE,
            eps=EPSILON,
            stochastic_rounding=False,
        )
        for weights in self.module.split_embedding_weights():
            self.fill(weights, workload)

    def prepare(self, ids, grads):
        lengths = np.concatenate([[0], *(np.full(len(x), x.shape[1]) for x in ids)])
        flat = np.concatenate([x.ravel() for x in ids]).astype(np.int64)
        return (self.tensor(flat), self.tensor(np.cumsum(lengths))), self.tensor(
            np.concatenate(grads, 1)
        )

    def forward(self, ids):
        return self.module(*ids)

    def step(self, ids, grads):
        self.forward(ids).backward(grads)
        self.wait()

    def rows(self, output):
        return output.cpu().numpy()


class EmbeddingBag(TorchContestant):
    """`torch.nn.EmbeddingBag(sparse=True)` with `torch.optim`."""

    def __init__(self, workload, optimizer, platform):
        super().__init__(platform)
        if optimizer == "rowwise":
            raise NotImplementedError("torch.optim has no row-wise Adagrad")
        torch.sparse.check_sparse_tensor_invariants.disable()
        self.tables = [
            torch.nn.EmbeddingBag.from_pretrained(
                torch.empty(rows, workload.width, device=self.device),
                freeze=False,
                mode="sum",
                sparse=True,
            )
            for rows in workload.rows
        ]
        for table in self.tables:
            self.fill(table.weight, workload)
        make = {
            "sgd": torch.optim.SGD,
            "adagrad": torch.optim.Adagrad,
            "adam": torch.optim.SparseAdam,
        }[optimizer]
        options = {} if optimizer == "sgd" else {"eps": EPSILON}
        self.optimizer = make([table.weight for table in self.tables], lr=RATE, **options)

    def prepare(self, ids, grads):
        return [self.tensor(x.astype(np.int64)) for x in ids], [self.tensor(x) for x in grads]

    def forward(self, ids):
        return [table(x) for table, x in zip(self.tables, ids, strict=True)]

    def step(self, ids, grads):
        self.optimizer.zero_grad()
        torch.autograd.backward(self.forward(ids), grads)
        self.optimizer.step()
        self.wait()

    def rows(self, output):
        return torch.cat(output, 1).cpu().numpy()
