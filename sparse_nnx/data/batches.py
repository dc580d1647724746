"""Batches from files. Grain and Arrow are optional, so they are imported on the first call."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jax.sharding import Mesh

from sparse_nnx import _checks
from sparse_nnx._types import PyTree
from sparse_nnx.data.packing import Features, MaxIds, Split

if TYPE_CHECKING:
    import grain


def batches(
    source: Any,
    features: PyTree,
    *,
    batch_size: int,
    max_ids: MaxIds = None,
    columns: Sequence[str] = (),
    weights: Mapping[str, str] | None = None,
    seed: int | None = None,
    mesh: Mesh | None = None,
) -> "grain.IterDataset":
    """Reads files into batches that all have the same shapes, with every row exactly once.

    It needs the `data` extra. Columns are converted as by `from_columns`, in background threads. An
    iterator's `get_state()` is a small JSON value, from which `set_state` resumes exactly.

    Args:
      source: a Parquet or CSV file, a folder, a list of them, an Arrow dataset or a frame. A path
        may be on `s3://`, `gs://` or `az://`.
      features: a list or dict of `FeatureSpec`. Each reads the column with its name.
      batch_size: the examples of a batch, on all hosts together.
      max_ids: the size of the buffer of each column of lists, or a dict of them by feature. A batch
        whose lists would overflow ends early, and the next one starts there.
      columns: the columns to pass on as arrays, such as labels and dense features.
      weights: for some features, the name of the column that has a weight for each of their ids.
      seed: shuffles the order of the row groups, and the rows within each.
      mesh: batches arrive on its devices, split by example. Each host reads its own share of the
        files, and all give the same number of batches.

    Returns:
      A Grain dataset of `(inputs, columns, mask)`. The mask is true for the real examples, and the
      columns are zero for the others.

    Raises:
      ValueError: for a missing column, a damaged file, a null in `columns`, an id outside its
        table, or one example with more ids than there is room for. It names the file.
      TypeError: for a column of the wrong type, or of types that differ between files.

    >>> table = snx.TableSpec(name="t", vocabulary_size=9, embedding_dim=4, optimizer=None)
    >>> seen = snx.FeatureSpec(name="seen", table_spec=table)
    >>> frame = {"seen": [[4, 2], [7, 7], [1]], "click": [1, 0, 1]}
    >>> for inputs, columns, mask in snx.batches(
    ...     frame, [seen], batch_size=2, max_ids=3, columns=["click"]
    ... ):
    ...     print(inputs["seen"].values, columns["click"], mask)
    [ 4  2 -1] [1 0] [ True False]
    [7 7 1] [0 1] [ True  True]
    """
    try:
        from sparse_nnx.data.iterators import Batches
    except ModuleNotFoundError as error:
        raise ImportError(
            f"snx.batches needs {error.name}. Run: pip install 'sparse-nnx[data]'"
        ) from error
    if isinstance(columns, str):
        raise TypeError(f"batches: columns is a list of names, as in [{columns!r}].")
    if seed is not None:
        seed = _checks.integer("batches", "seed", seed, at_least=0)
    split, wanted = Split(mesh), Features.of("batches", features, weights, max_ids)
    return Batches(
        source, wanted, list(columns), split, split.examples("batches", batch_size), seed
    )
