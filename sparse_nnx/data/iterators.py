"""The Grain dataset behind `batches`, as three iterators with a prefetching thread between each.

`_Blocks` reads and decodes this host's pieces of the files. `_HostBatches` cuts the blocks into
batches. `_AgreedBatches` makes all hosts give the same number of them.
"""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import grain
import jax
import numpy as np
import xxhash
from jax.experimental import multihost_utils

from sparse_nnx._types import ArrayInput
from sparse_nnx.data.packing import Features, Split, pack, padded
from sparse_nnx.data.schemas import Block, Decoder
from sparse_nnx.data.sources import File, Source, find_files
from sparse_nnx.inputs.bags import Ids

Batch: TypeAlias = tuple[dict[str, Ids], dict[str, ArrayInput], ArrayInput]

_BATCHES_AHEAD = 4
_BLOCKS_AHEAD = 1


class _Piece(NamedTuple):
    """A piece of a file. If `is_shared`, every host reads it, and keeps every nth row."""

    file: int
    number: int
    is_shared: bool


@dataclasses.dataclass(frozen=True)
class _Epoch:
    """What every iterator over one dataset shares.

    Attributes:
      pieces: those that this host reads, in order.
      examples: how many a device's part of a batch has.
      host, hosts: this host's number among those that have devices in the mesh, and their count.
    """

    files: Sequence[File]
    pieces: Sequence[_Piece]
    decoder: Decoder
    features: Features
    split: Split
    examples: int
    seed: int | None
    host: int
    hosts: int

    def fingerprint(self) -> str:
        """Changes with all that a position depends on. The files may move to another folder."""
        files = [(os.path.basename(file.name), file.size) for file in self.files]
        return xxhash.xxh64_hexdigest(repr((files, self.seed, self.hosts)).encode())

    def known_rows(self) -> np.ndarray:
        """For each piece, at least how many rows this host gets from the later ones."""
        rows = [
            (self.files[x.file].rows[x.number] or 0) // (self.hosts if x.is_shared else 1)
            for x in self.pieces
        ]
        return sum(rows) - np.cumsum(rows, dtype=np.int64)


class _Read(NamedTuple):
    """A decoded block, where it is, and at least how many rows follow it."""

    block: Block
    piece: int
    number: int
    rows_after: int


class _Blocks(grain.DatasetIterator[_Read]):
    _state: dict[str, int]
    _reads: Iterator[_Read]

    def __init__(self, epoch: _Epoch) -> None:
        super().__init__()
        self._epoch = epoch
        self.set_state({"piece": 0, "block": 0})

    @staticmethod
    def _read(epoch: _Epoch, first_piece: int, first_block: int) -> Iterator[_Read]:
        rows_after = epoch.known_rows()
        for index in range(first_piece, len(epoch.pieces)):
            piece = epoch.pieces[index]
            file, skipped = epoch.files[piece.file], first_block if index == first_piece else 0
            with file.named_in_errors():
                tables = enumerate(file.blocks(piece.number, epoch.decoder.names))
                for number, table in itertools.islice(tables, skipped, None):
                    rows = np.arange(len(table))
                    if piece.is_shared:
                        rows = rows[epoch.host :: epoch.hosts]
                    if epoch.seed is not None:
                        seed = epoch.seed, piece.file, piece.number, number
                        np.random.default_rng(seed).shuffle(rows)
                    if len(rows):
                        block = epoch.decoder.decode(file, table)
                        is_whole = epoch.seed is None and len(rows) == len(table)
                        block = block if is_whole else block[rows]
                        yield _Read(block, index, number, int(rows_after[index]))

    def __next__(self) -> _Read:
        try:
            read = next(self._reads)
        except Exception:  # A generator ends with its error. A retry must not look like the end.
            self.set_state(self._state)
            raise
        self._state = {"piece": read.piece, "block": read.number + 1}
        return read

    def get_state(self) -> dict[str, int]:
        return self._state

    def set_state(self, state: dict[str, int]) -> None:
        self._state, self._reads = state, self._read(self._epoch, state["piece"], state["block"])


def _fits_device(name: str, values: np.ndarray) -> None:
    narrow = jax.dtypes.canonicalize_dtype(values.dtype)
    if values.dtype.kind in "iu" and (values.astype(narrow) != values).any():
        raise ValueError(
            f"Column {name!r} has integers that JAX would cut to 32 bits. Store it as floats, or "
            "as the difference from a nearby value."
        )


def _assemble(epoch: _Epoch, parts: Sequence[Sequence[Block]]) -> Batch:
    """A batch on its devices, from the blocks of each part."""
    split, examples, empty = epoch.split, epoch.examples, epoch.decoder.empty
    parts = [blocks or [empty] for blocks in parts]
    inputs, columns = {}, {}
    for name in empty.ids:
        room = split.share(epoch.features.max_ids.get(name, 0))
        inputs[name] = pack([[x.ids[name] for x in part] for part in parts], split, examples, room)
    for name in empty.columns:
        columns[name] = padded([[x.columns[name] for x in part] for part in parts], examples, 0)
        if split.mesh is not None:
            _fits_device(name, columns[name])
    mask = np.concatenate([np.arange(examples) < sum(x.size for x in part) for part in parts])
    return split.place((inputs, columns, mask))


class _HostBatches(grain.DatasetIterator[tuple[Batch, int]]):
    """Gives each batch with a number of batches that this host is sure to give after it.

    Its state is the position of the next row: a piece, a block of it, and a row of that.
    """

    def __init__(self, epoch: _Epoch) -> None:
        blocks = grain.experimental.ThreadPrefetchDatasetIterator(_Blocks(epoch), _BLOCKS_AHEAD)
        super().__init__(blocks)
        self._epoch, self._blocks = epoch, blocks
        self._read: _Read | None = None
        self._piece = self._block = self._row = 0

    def _current(self) -> _Read | None:
        """The block that has the next row, or `None` at the end."""
        while self._read is None or self._row >= self._read.block.size:
            self._read = next(self._blocks, None)
            if self._read is None:
                self._piece, self._block, self._row = len(self._epoch.pieces), 0, 0
                return None
            if (self._read.piece, self._read.number) != (self._piece, self._block):
                self._piece, self._block, self._row = self._read.piece, self._read.number, 0
        return self._read

    def _next_part(self) -> list[Block]:
        """The examples for one device: as many as it has room for, in each of its buffers."""
        epoch, examples = self._epoch, self._epoch.examples
        part: list[Block] = []
        room = {name: epoch.split.share(x) for name, x in epoch.features.max_ids.items()}
        while examples:
            read = self._current()
            if read is None:
                break
            start, stop = self._row, min(self._row + examples, read.block.size)
            lists = {k: x.offsets for k, x in read.block.ids.items() if x.offsets is not None}
            for name, offsets in lists.items():
                fits = np.searchsorted(offsets, offsets[start] + room[name], side="right") - 1
                if fits == start and not part:
                    raise self._too_long(read, name, offsets[start + 1] - offsets[start])
                stop = min(stop, int(fits))
            if stop == start:
                break
            part.append(read.block[start:stop])
            for name, offsets in lists.items():
                room[name] -= offsets[stop] - offsets[start]
            examples, self._row = examples - (stop - start), stop
        return part

    def _too_long(self, read: _Read, name: str, length: int) -> ValueError:
        epoch = self._epoch
        share = "" if epoch.split.mesh is None else "a device's share of "
        return ValueError(
            f"{epoch.files[epoch.pieces[read.piece].file].name}: one example has {length:,} ids in "
            f"column {name!r}, more than {share}max_ids={epoch.features.max_ids[name]}. Raise that "
            f"to {length * epoch.split.parts} or more."
        )

    def __next__(self) -> tuple[Batch, int]:
        epoch, before = self._epoch, self.get_state()
        try:
            parts = [self._next_part() for _ in range(epoch.split.own_parts)]
            batch = _assemble(epoch, parts) if parts[0] else None
        except Exception:  # So that no row is lost to one who goes on after an error.
            self.set_state(before)
            raise
        if batch is None:
            raise StopIteration
        read = self._read
        rows = 0 if read is None else read.block.size - self._row + read.rows_after
        return batch, -(-rows // (epoch.examples * epoch.split.own_parts))

    def get_state(self) -> dict[str, int]:
        return {"piece": self._piece, "block": self._block, "row": self._row}

    def set_state(self, state: dict[str, int]) -> None:
        self._read, self._row = None, state["row"]
        self._piece, self._block = state["piece"], state["block"]
        self._blocks.set_state({"piece": self._piece, "block": self._block})


class _AgreedBatches(grain.DatasetIterator[Batch]):
    """Pads this host's batches to as many as any host has.

    How many that is depends on where lists overflow. So the hosts agree on a number of batches that
    one of them is sure to have, give that many, and ask again: a few times in an epoch.
    """

    _FIELDS = ("piece", "block", "row")

    def __init__(self, epoch: _Epoch) -> None:
        own = grain.experimental.ThreadPrefetchDatasetIterator(_HostBatches(epoch), _BATCHES_AHEAD)
        super().__init__(own)
        self._epoch, self._own, self._agreed = epoch, own, 0
        self._fingerprint = epoch.fingerprint()

    def _of_all_hosts(self, numbers: Sequence[int]) -> list[list[int]]:
        if self._epoch.hosts == 1:
            return [list(numbers)]
        return multihost_utils.process_allgather(np.array(numbers, np.int32)).tolist()

    def __next__(self) -> Batch:
        batch, more = next(self._own, (None, -1))
        if not self._agreed:
            self._agreed = max(count for (count,) in self._of_all_hosts([more + 1]))
        if not self._agreed:
            raise StopIteration
        self._agreed -= 1
        return batch or _assemble(self._epoch, [[]] * self._epoch.split.own_parts)

    def get_state(self) -> dict[str, Any]:
        """The position of every host. It is the same on all, and all must call this together."""
        own = self._own.get_state()
        return {
            "files": self._fingerprint,
            "hosts": self._of_all_hosts([own[k] for k in self._FIELDS]),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        if state.get("files") != self._fingerprint:
            raise ValueError(
                "This position was taken with other files, another seed or another number of "
                "hosts. Call snx.batches as it was called then, or start from the beginning."
            )
        position = map(int, state["hosts"][self._epoch.host])
        self._own.set_state(dict(zip(self._FIELDS, position, strict=True)))
        self._agreed = 0


def _own_pieces(files: Sequence[File], seed: int | None, host: int, hosts: int) -> list[_Piece]:
    """The hosts take whole pieces in turn, and share the few that are left over."""
    pieces = [
        (index, number)
        for index, file in enumerate(files)
        for number, rows in enumerate(file.rows)
        if rows != 0
    ]
    if seed is not None:
        pieces = [pieces[i] for i in np.random.default_rng(seed).permutation(len(pieces))]
    whole = len(pieces) - len(pieces) % hosts
    own = [_Piece(*piece, is_shared=False) for piece in pieces[host:whole:hosts]]
    return own + [_Piece(*piece, is_shared=True) for piece in pieces[whole:]]


class Batches(grain.IterDataset[Batch]):
    """One pass over a source. See `batches`."""

    def __init__(
        self,
        source: Source,
        features: Features,
        columns: Sequence[str],
        split: Split,
        examples: int,
        seed: int | None,
    ) -> None:
        super().__init__()
        host, hosts = 0, 1
        if split.own_parts != split.parts:
            host, hosts = jax.process_index(), jax.process_count()
            if split.own_parts * hosts != split.parts:
                raise ValueError("snx.batches needs a mesh with as many devices of every host.")
        names = dict.fromkeys([*features.tables, *features.weights.values(), *columns])
        files = [x for x in find_files(source, names) if any(rows != 0 for rows in x.rows)]
        decoder = Decoder(files, features, columns)
        if decoder.needs_first_block:
            everything = _own_pieces(files, None, 0, 1)
            first = _Epoch(files, everything, decoder, features, split, examples, None, 0, 1)
            next(_Blocks(first), None)
        pieces = _own_pieces(files, seed, host, hosts)
        self._epoch = _Epoch(files, pieces, decoder, features, split, examples, seed, host, hosts)

    def __iter__(self) -> grain.DatasetIterator[Batch]:
        return _AgreedBatches(self._epoch)
