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
      sort_warps: the warps in a block of the sort.
      sort_blocks: the most blocks of the sort.
    """

    block: int = 128
    gather_loads: int = 8
    update_loads: int = 2
    chunk: int = 64
    teams: int = 8192
    sort_warps: int = 32
    sort_blocks: int = 132

    def __post_init__(self) -> None:
        is_valid = self.block in range(32, 1025, 32) and self.sort_warps in (8, 16, 24, 32)
        if not is_valid or min(dataclasses.astuple(self)) < 1:
            raise ValueError(
                f"{self} is invalid. All must be positive, block a multiple of 32 up to 1024, and "
                "sort_warps a multiple of 8 up to 32."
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
    "sort_warps": (8, 16, 32),
    "sort_blocks": (66, 132, 264),
}
