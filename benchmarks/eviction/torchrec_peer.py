"""Prints, as JSON, the hit rates of TorchRec's policies. It runs in a Python that has TorchRec."""

import json

import torch
from torchrec.modules import mc_modules
from torchrec.sparse.jagged_tensor import JaggedTensor

from benchmarks.eviction import workload

POLICIES = {
    "LRU": mc_modules.LRU_EvictionPolicy,
    "LFU": mc_modules.LFU_EvictionPolicy,
    "DistanceLFU": mc_modules.DistanceLFU_EvictionPolicy,
}


def hits(policy, interval):
    module = mc_modules.MCHManagedCollisionModule(
        zch_size=workload.CAPACITY,
        device=torch.device("cpu"),
        eviction_policy=policy(),
        eviction_interval=interval,
        input_hash_size=2**63 - 1,
    )
    for batch in workload.batches():
        keys = torch.from_numpy(batch)
        features = {"f": JaggedTensor(keys, lengths=torch.ones_like(keys))}
        # A key without a row is sent to the last row, which all those share.
        yield float((module.remap(features)["f"].values() < workload.CAPACITY - 1).float().mean())
        module.profile(features)
        module.evict()


if __name__ == "__main__":
    rates = {
        f"TorchRec {name}, evicting every {interval} steps": workload.hit_rates(
            [*hits(x, interval)]
        )
        for name, x in POLICIES.items()
        for interval in (2, 20)
    }
    print(json.dumps(rates))
