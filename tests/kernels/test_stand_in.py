"""What only the stand-in card can show: that it notices bugs, and that launches enter graphs."""

import re

import pytest

from sparse_nnx.check import models
from sparse_nnx.kernels.cuda import self_test, source
from tests.kernels import stand_in

pytestmark = pytest.mark.stand_in

WRONG = "[Nn]ot equal|non-finite"
# The text to replace, what to put there, and how the test of `"auto"` then fails.
BUGS = {
    "misaligned load": ("<T>*>(start + Column(i));", "<T>*>(start + Column(i) + 1);", "misaligned"),
    "wild load": ("+ row * Stride);", "+ (row << 36) * Stride);", "illegal address"),
    "wrong mask": (" << (threadIdx.x % 32 & -lanes)", "", "not in its own mask"),
    "two writers": ("job.RowAt(from - 1);", "-1;", WRONG),
    "no barrier in a sum": ("__syncthreads();  // Every warp's part is there.", "", WRONG),
    "no barrier in the sort": ("__syncthreads();  // The tile is sorted.", "", f"{WRONG}|illegal"),
    "no barrier in a warp": ("__syncwarp(kWholeWarp);  // The entries are staged.", "", WRONG),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_noticed_before_a_table_is_touched(bug, tmp_path):
    """A kernel that fails spoils its process, as on a card. So each bug gets one of its own."""
    old, new, message = BUGS[bug]
    assert any(old in source.read(x) for x in ("common.cuh", "rows.cuh", "update.cu", "sort.cu"))
    (tmp_path / "planted.py").write_text(f"""
import jax, sparse_nnx as snx
from sparse_nnx.kernels.cuda import source
read = source.read
source.read = lambda name: read(name).replace({old!r}, {new!r})
table = snx.TableSpec(name="t", vocabulary_size=9, embedding_dim=4, optimizer=None)
features = [snx.FeatureSpec(name="t", table_spec=table)]
jax.jit(lambda: snx.EmbeddingTables.init(jax.random.key(0), features)({{"t": [1]}})).lower()
""")
    errors = stand_in.run(tmp_path / "planted.py").stderr
    assert re.search(message, errors), errors
    assert re.search('RuntimeError: .*known-answer test.*backend="xla"', errors), errors


@pytest.mark.parametrize(
    "check", [self_test._failure.__wrapped__, lambda: models.check_steps("cuda")]
)
def test_the_checks_run_kernels_in_graphs(check):
    stand_in.reset_counts()
    assert check() is None
    assert stand_in.count("sparse_nnx_update captures") > 0 and stand_in.count("graph launches") > 0


@pytest.mark.parametrize("backend", ["cuda", "xla"])
def test_the_check_command_passes(backend):
    done = stand_in.run("sparse_nnx.check", "--notime", "--here", backend)
    assert done.returncode == 0 and "ok      bfloat16 update" in done.stdout, done.stdout
