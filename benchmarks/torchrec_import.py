"""Trains in TorchRec, imports the table and its optimizer, and trains on in both.

python -m benchmarks.torchrec_import [VECTORS.json]  # It needs torchrec beside sparse_nnx.

With a path, it also writes FBGEMM's results there, for tests/optim/test_fbgemm.py.
"""

import json
import pathlib
import sys
import tempfile

import numpy as np
import optax
import torch
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from flax import nnx
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_modules

import sparse_nnx as snx
from benchmarks.common.report import figures

ROWS, WIDTH, STEPS, CPU = 6, 4, 4, torch.device("cpu")
CASES = [
    ("EXACT_SGD", {"weight_decay": 0.1}),
    ("EXACT_ADAGRAD", {"learning_rate": 0.1, "weight_decay": 0.1}),
    ("EXACT_ROWWISE_ADAGRAD", {"eps": 0.01, "weight_decay": 0.1}),
    ("EXACT_ROWWISE_ADAGRAD", {"weight_decay": 0.1, "weight_decay_mode": "L2"}),
    ("EXACT_ROWWISE_ADAGRAD", {"weight_decay": 0.1, "weight_decay_mode": "DECOUPLE"}),
]


def torchrec_model(fused_params):
    config = torchrec.EmbeddingBagConfig(ROWS, WIDTH, "product", feature_names=["viewed"])
    bags = torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))
    sharder = EmbeddingBagCollectionSharder(fused_params=fused_params)
    whole = {"product": sharding_plan.table_wise(rank=0, compute_kernel="fused")}
    plan = sharding_plan.construct_module_sharding_plan(bags, whole, sharder, 1, 1, "cpu")
    return DistributedModelParallel(
        bags, device=CPU, plan=ShardingPlan({"": plan}), sharders=[sharder]
    )


def compare(name, settings):
    """The greatest difference after training on, and the case as a test vector."""
    fused_params = {"optimizer": EmbOptimType[name], **settings}
    fused_params["weight_decay_mode"] = WeightDecayMode[settings.get("weight_decay_mode", "NONE")]
    # On a CPU, FBGEMM's fast path for float32 gradients skips the decay that its GPU kernels and
    # its general path apply. The gradients here are exact in float16.
    general_path = {"output_dtype": SparseType.FP16} if "weight_decay_mode" in settings else {}
    torch.manual_seed(0)
    theirs, rng = torchrec_model(fused_params | general_path), np.random.default_rng(0)
    ids = rng.integers(0, ROWS, (2 * STEPS, 2, 2))
    d_out = rng.integers(-9, 10, (2 * STEPS, 2, WIDTH)).astype(np.float32) / 8

    def train(steps):
        for i in steps:
            lengths, values = torch.tensor([2, 2]), torch.tensor(ids[i].ravel())
            batch = torchrec.KeyedJaggedTensor(["viewed"], values, lengths=lengths)
            theirs(batch).values().backward(torch.tensor(d_out[i]))

    key = "embedding_bags.product.weight"
    weights = theirs.state_dict()[key].local_shards()[0].tensor
    case = {"name": f"{name} {settings.get('weight_decay_mode', '')}".strip(), "optimizer": name}
    case |= {"settings": settings, "before": weights.tolist()}
    train(range(STEPS))

    ours = snx.Embed.from_weights(
        weights, optimizer=snx.from_fbgemm(**fused_params), combiner="sum", name="product"
    )
    optimizer = snx.Optimizer(ours, optax.sgd(0.0))
    state = theirs.fused_optimizer.state_dict()["state"].get(key, {})
    if "product.momentum1" in state:
        accumulator = state["product.momentum1"].local_shards()[0].tensor
        optimizer.set_slots("product", {"accumulator": accumulator})
    optimizer.set_step(STEPS)

    train(range(STEPS, 2 * STEPS))
    for i in range(STEPS, 2 * STEPS):
        optimizer.update(ours, snx.grad(lambda m, i=i: (m(ids[i]) * d_out[i]).sum())(ours))
    case |= {"ids": ids.tolist(), "d_out": d_out.tolist(), "after": weights.tolist()}
    return abs(np.asarray(ours.get_table()) - weights.detach().numpy()).max(), case


def compare_keys():
    """How many raw ids read another row here than through TorchRec's managed collisions."""
    policy, raw = mc_modules.LRU_EvictionPolicy(), torch.tensor([2**40, 7, 11, 2**50])
    module = mc_modules.MCHManagedCollisionModule(10, CPU, policy, 1, input_hash_size=2**62)
    features = {"viewed": torchrec.JaggedTensor(raw, lengths=torch.ones(4, dtype=torch.int64))}
    theirs = [module(features)["viewed"].values() for _ in range(2)][-1]

    table = torch.nn.Parameter(torch.arange(10.0, dtype=torch.bfloat16)[:, None])
    ours = snx.KeyedEmbed(10, 1, optimizer=None, rngs=nnx.Rngs(0))
    state = module.state_dict()
    keys, rows = state["_mch_sorted_raw_ids"], state["_mch_remapped_ids_mapping"]
    has_key = keys != torch.iinfo(torch.int64).max
    ours.set_table(table)
    ours.assign(rows[has_key].numpy(), keys[has_key].numpy())
    return (np.asarray(ours(raw.numpy())[:, 0]) != theirs.numpy()).sum()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=1, rank=0)
        results = [compare(*case) for case in CASES]
    print(figures([*((case["name"], x) for x, case in results), ("wrong keys", compare_keys())]))
    if sys.argv[1:]:
        source = "FBGEMM's CPU build under TorchRec, by python -m benchmarks.torchrec_import"
        vectors = {"source": source, "cases": [case for _, case in results]}
        pathlib.Path(sys.argv[1]).write_text(json.dumps(vectors) + "\n")
