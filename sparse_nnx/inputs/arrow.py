"""Turns Arrow's columns of text or integers into keys, without a Python object for each value."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import xxhash
from jaxtyping import Int64

from sparse_nnx import _native
from sparse_nnx._types import PADDING

ArrowArray: TypeAlias = Any
"""A `pyarrow.Array` or `pyarrow.ChunkedArray`. PyArrow is optional, so it is imported late."""

_INTERFACE = 1
# The bytes of an offset or a view, by the name of the type.
_ITEM_SIZES = {
    "string": 4,
    "binary": 4,
    "large_string": 8,
    "large_binary": 8,
    "string_view": 16,
    "binary_view": 16,
}


@functools.cache
def _native_hash() -> Callable[..., None] | None:
    """`SparseNnxHashTexts`, unless the package was installed without a compiler."""
    library = _native.load("inputs", _INTERFACE)
    if isinstance(library, str):
        return None
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    function = library.SparseNnxHashTexts  # ctypes releases the GIL while it runs.
    function.argtypes = [pointer, integer, integer, pointer, integer, pointer]
    function.restype = None
    return function


def _hash_texts(texts: ArrowArray, rows: Int64[np.ndarray, " n"] | None) -> np.ndarray:
    """The keys of all the values of a plain array, or of those at `rows`, where -1 is a null."""
    native_hash = _native_hash()
    if native_hash is None:
        import pyarrow

        texts = texts.cast(pyarrow.large_binary())
        values = texts if rows is None else texts.take(pyarrow.array(rows, mask=rows < 0))
        bits = [2**64 - 1 if x is None else xxhash.xxh64_intdigest(x) for x in values.to_pylist()]
        return np.array(bits, np.uint64).view(np.int64)
    keys = np.empty(len(texts) if rows is None else len(rows), np.int64)
    addresses = [None if buffer is None else buffer.address for buffer in texts.buffers()]
    native_hash(
        (ctypes.c_void_p * len(addresses))(*addresses),
        _ITEM_SIZES[str(texts.type)],
        texts.offset,
        None if rows is None else rows.ctypes.data,
        len(keys),
        keys.ctypes.data,
    )
    return keys


def _integers(array: ArrowArray) -> Int64[np.ndarray, " n"]:
    if not array.null_count:
        return array.to_numpy().astype(np.int64, copy=False)
    return array.cast("int64", safe=False).fill_null(PADDING).to_numpy()


def _keys_of_dictionary(array: ArrowArray) -> np.ndarray:
    dictionary, rows = array.dictionary, _integers(array.indices)
    if rows.max(initial=-1) >= len(dictionary):
        raise ValueError("This dictionary column is damaged: an index is beyond its dictionary.")
    # A slice of a column keeps the whole column's dictionary, which may be far longer.
    if len(dictionary) > len(rows) and str(dictionary.type) in _ITEM_SIZES:
        return _hash_texts(dictionary, rows)
    return np.append(_keys_of_chunk(dictionary), PADDING)[rows]


def _keys_of_chunk(array: ArrowArray) -> np.ndarray:
    import pyarrow

    if isinstance(array, pyarrow.DictionaryArray):
        return _keys_of_dictionary(array)
    if isinstance(array, pyarrow.RunEndEncodedArray):
        return _keys_of_chunk(array.values)[run_numbers(array)]
    if isinstance(array, pyarrow.ExtensionArray):
        return _keys_of_chunk(array.storage)
    if pyarrow.types.is_integer(array.type):
        return _integers(array)
    if pyarrow.types.is_fixed_size_binary(array.type):
        array = array.cast(pyarrow.large_binary())
    return _hash_texts(array, None)


def run_numbers(array: ArrowArray) -> np.ndarray:
    """For each element of a run-end encoded array, which of its `values` it is."""
    positions = np.arange(array.offset, array.offset + len(array))
    return np.searchsorted(array.run_ends.to_numpy(), positions, side="right")


def plain_type(kind: Any) -> Any:
    """An Arrow type without its encodings: dictionaries, runs and extension types."""
    if hasattr(kind, "storage_type"):
        return plain_type(kind.storage_type)
    is_encoded = hasattr(kind, "index_type") or hasattr(kind, "run_end_type")
    return plain_type(kind.value_type) if is_encoded else kind


def is_text(kind: Any) -> bool:
    """Whether an Arrow type, under any encoding, is one of strings or bytes."""
    name = str(plain_type(kind))
    return name in _ITEM_SIZES or name.startswith("fixed_size_binary")


def is_integer(kind: Any) -> bool:
    import pyarrow

    return pyarrow.types.is_integer(plain_type(kind))


def is_list(kind: Any) -> bool:
    """Whether an Arrow type is one of lists, of any layout."""
    return hasattr(kind, "value_field")


def has_keys(column: object) -> bool:
    """Whether something is an Arrow column of text or integers, as `keys_of` takes."""
    kind = getattr(column, "type", None)
    return hasattr(column, "null_count") and (is_text(kind) or is_integer(kind))


def keys_of(column: ArrowArray) -> Int64[np.ndarray, " n"]:
    """The keys of an Arrow column of text or integers. A null's is -1."""
    keys = [_keys_of_chunk(chunk) for chunk in getattr(column, "chunks", [column])]
    return keys[0] if len(keys) == 1 else np.concatenate([np.zeros(0, np.int64), *keys])
