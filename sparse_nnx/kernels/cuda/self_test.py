"""Checks the kernels against known answers on this process's own cards, before it trusts them.

They have run only on a stand-in for a card. A wrong kernel would spoil a table in silence, so a
failure raises. It does not fall back to `xla`, since the hosts of a job could then disagree.
"""

import concurrent.futures
import functools

import jax
import numpy as np

from sparse_nnx._types import Rows, Stored
from sparse_nnx.inputs.batch import Batch
from sparse_nnx.kernels.cuda import nvrtc
from sparse_nnx.kernels.cuda.backend import CudaBackend
from sparse_nnx.storage.array import Storage
from sparse_nnx.storage.stack import Table

_ROWS, _WIDTH = 600, 32  # The sort takes two passes.
_BAGS = (48, 12), (2, 300)  # For a team each, and for a block each.
_STEPS = 4  # XLA puts a program's launches into a CUDA graph only after its first runs.


def _step(stored: Stored, ids: list[jax.Array], d_out: list[Rows]) -> tuple[Stored, list[Rows]]:
    kernels, storage = CudaBackend(), Storage.of_width(_WIDTH)
    batches = [Batch(x, None, None, Table.of_array(_ROWS, _WIDTH)) for x in ids]
    pooled = kernels.gather(stored, storage, batches)
    return kernels.scatter_add(stored, storage, kernels.gradient(batches, d_out, _WIDTH)), pooled


def _check(card: jax.Device) -> None:
    """Takes some steps with small integers, whose sums are exact in any order."""
    rng, step = np.random.default_rng(0), jax.jit(_step, donate_argnums=0)
    table = rng.integers(-8, 8, (_ROWS, _WIDTH)).astype(np.float32)
    stored, inputs = jax.device_put(table.reshape(-1, 128).copy(), card), []
    for _ in range(_STEPS):
        # Some are padding, and a third are one row, whose gradient then spans many chunks.
        ids = [
            np.clip(rng.integers(-60, _ROWS * 3 // 2, x, np.int32), -1, _ROWS - 1) for x in _BAGS
        ]
        d_out = [rng.integers(-2, 3, (len(x), _WIDTH)).astype(np.float32) for x in ids]
        inputs.append(jax.device_put((ids, d_out), card))  # All stay, so each has a new address.
        stored, pooled = step(stored, *inputs[-1])
        for own, found in zip(ids, pooled, strict=True):
            np.testing.assert_array_equal(found, (table[own] * (own >= 0)[..., None]).sum(axis=1))
        for own, values in zip(ids, d_out, strict=True):
            np.add.at(table, own[own >= 0], values[np.nonzero(own >= 0)[0]])
    np.testing.assert_array_equal(np.reshape(np.asarray(stored), table.shape), table)


@functools.cache
def _failure() -> tuple[str, BaseException] | None:
    cards = {card.device_kind: card for card in reversed(nvrtc.attached_cards())}
    # This is called while a user's program is lowered. Another thread has none of its contexts.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        errors = ((kind, pool.submit(_check, card).exception()) for kind, card in cards.items())
        return next(((kind, error) for kind, error in errors if error is not None), None)


def require_passed() -> None:
    """Runs the test once, on each kind of card that is attached, and raises if it failed."""
    if (failure := _failure()) is not None:
        raise RuntimeError(
            f"The CUDA kernels failed their known-answer test on this {failure[0]}, so none has "
            'touched your tables. Pass backend="xla", and report this with the output of '
            "`python -m sparse_nnx.check`."
        ) from failure[1]
