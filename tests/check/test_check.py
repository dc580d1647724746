"""`python -m sparse_nnx.check`."""

import os
import subprocess
import sys

import jax.numpy as jnp
import pytest

from sparse_nnx.check import report, timing
from sparse_nnx.kernels.xla import XlaBackend
from tests.helpers import ROOT


@pytest.mark.once
def test_a_backend_that_cannot_compile_does_not_stop_the_rest():
    command = [sys.executable, "-m", "sparse_nnx.check", "--backends=tpu,cpu", "--notime"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    tpu, cpu = done.stdout.split("backend='cpu'\n")
    assert done.returncode == 1 and done.stderr.endswith("FAILED: tpu (exit status 1)\n")
    whole_models = 3
    assert "needs a TPU" in tpu and "FAILED" not in cpu
    assert cpu.count("  ok  ") == len(report.CASES | report.NARROW_CASES) + whole_models


def test_a_broken_kernel_is_caught(monkeypatch, capsys):
    name, take = "gather, width 128", XlaBackend.take
    monkeypatch.setattr(report, "CASES", {name: report.CASES[name]})
    monkeypatch.setattr(report, "NARROW_CASES", {})
    assert report.check("xla", timed=False)
    monkeypatch.setattr(XlaBackend, "take", lambda *args: take(*args).at[7].multiply(1.001))
    assert not report.check("xla", timed=False)
    assert f"FAILED  {name}: AssertionError" in capsys.readouterr().out


def test_overlapping_kernels_count_once():
    assert timing.busy_time([(5, 10), (0, 2), (6, 1), (12, 5)]) == 14


def test_a_profile_without_a_card_gives_no_time_for_one():
    assert timing.card_milliseconds(lambda: jnp.ones(4) + 1, 2) is None
