"""The choices that change the CUDA kernels' speed, and at most the last bits of their results."""

import dataclasses
import os

VARIABLE = "SPARSE_NNX_CUDA_TUNING"


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The defaults are estimates for an H100. `python -m benchmarks.step --tune` times others.

    Attributes:
      block: the threads in a block of the gather and the update.
      gather_loads: the 16-byte loads that each lane of the gather keeps in flight.
      update_loads: the same for the update, from each array.
      chunk: the most sorted entries that a team of the update takes.
      teams: a small batch gets shorter chunks, so that about this many teams share it.
      sort_blocks: the most blocks of the sort. 0 is one for each of the card's multiprocessors.
    """

    block: int = 128
    gather_loads: int = 4
    update_loads: int = 2
    chunk: int = 64
    teams: int = 8192
    sort_blocks: int = 0

    def __post_init__(self) -> None:
        loads = self.gather_loads, self.update_loads
        is_valid = self.block in (64, 128, 256) and all(x in (1, 2, 4, 8, 16) for x in loads)
        if not is_valid or min(self.chunk, self.teams, self.sort_blocks + 1) < 1:
            raise ValueError(
                f"{self} is invalid. block must be 64, 128 or 256, the loads powers of two up to "
                "16, and the others positive."
            )

    @classmethod
    def from_environment(cls) -> "Tuning":
        """The defaults, changed as in `SPARSE_NNX_CUDA_TUNING=block=256,chunk=32`."""
        text = os.environ.get(VARIABLE, "")
        try:
            return cls(
                **{k.strip(): int(x) for k, x in (y.split("=") for y in text.split(",") if y)}
            )
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{VARIABLE}={text} can't be used ({error}). Write it as block=256,chunk=32, with "
                f"names from {cls()}."
            ) from error


ALTERNATIVES = {
    "block": (64, 128, 256),
    "gather_loads": (2, 4, 8, 16),
    "update_loads": (1, 2, 4),
    "chunk": (16, 32, 64, 128),
    "teams": (2048, 8192, 32768),
    "sort_blocks": (0, 66, 264),
}
