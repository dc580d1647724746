"""One of two processes that run the scaled-down step in TorchRec, placed by its planner."""

import datetime
import json
import os
import sys

import torch
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward

from benchmarks.common.workloads import RATE
from benchmarks.exchange import workload


def small(distribution, rank, port):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", f"tcp://127.0.0.1:{port}", datetime.timedelta(seconds=300), 2, rank
    )
    tables = [
        torchrec.EmbeddingBagConfig(
            name=x, num_embeddings=n, embedding_dim=workload.WIDTH, feature_names=[x]
        )
        for x, n in zip(workload.NAMES, workload.SMALL_ROWS, strict=True)
    ]
    bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    _apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, bags.parameters(), {"lr": RATE})
    model = torchrec.distributed.DistributedModelParallel(bags, device=torch.device("cpu"))
    given = workload.draw_ids(workload.SMALL_ROWS, workload.SMALL_BATCH, distribution)
    own = [torch.from_numpy(x).chunk(2)[rank] for x in given.values()]
    values = torch.cat([x.ravel() for x in own])
    lengths = torch.cat([torch.full((len(x),), x.shape[1], dtype=torch.int32) for x in own])

    def once():
        out = model(torchrec.KeyedJaggedTensor(workload.NAMES, values, lengths=lengths)).values()
        out.backward(out.detach())
        torch.distributed.barrier()

    return {"ms": workload.median_milliseconds(once)}


if __name__ == "__main__":
    print(json.dumps(small(**json.loads(sys.argv[1]))))
