"""The ranking example: its data, a short run, and a resume."""

import itertools
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import sparse_nnx as snx
from sparse_nnx.examples import purchases, ranking
from tests.helpers import ROOT

pytestmark = pytest.mark.once


def test_auc():
    labels, scores = np.array([0, 1, 0, 1, 1]), np.array([0.1, 0.4, 0.4, 0.8, 0.0])
    assert ranking.auc(labels, scores) == (1.5 + 2 + 0) / 6


def test_features_use_the_past_and_the_label_the_next_28_days():
    rows = pd.DataFrame({"household": 1, "product": [7, 8, 7, 7, 8], "basket": [0, 0, 1, 2, 2]})
    rows["time"] = pd.Timestamp("2017-01-01") + pd.to_timedelta([0, 0, 28, 57, 57], "D")
    rows[["category", "quantity", "sales_value", "retail_disc"]] = 2
    purchases._add_features_and_label(rows)
    assert rows[purchases.LABEL].tolist() == [True, False, False, False, False]
    assert rows.times_bought.tolist() == [0, 0, 1, 2, 1]
    assert rows.days_since_bought.tolist() == [400, 400, 28, 29, 57]
    baskets, previous = purchases._previous_baskets(rows)
    history = baskets.take(previous.array.__arrow_array__()).to_pylist()
    assert history == [None, None, [(7, 2), (8, 2)], [(7, 2)], [(7, 2)]]


def test_a_short_run_beats_its_baseline(tmp_path):
    command = [sys.executable, "-m", ranking.__name__, f"--run_dir={tmp_path}", "--periods=8"]
    subprocess.run([*command, "--devices=2"], cwd=ROOT, check=True, timeout=600)
    last = pd.read_csv(tmp_path / "aucs.csv").iloc[-1]
    assert last["model"] > last["baseline"] + 0.01 and abs(last["model"] - last["int8 copy"]) < 1e-3
    assert (tmp_path / "auc.png").exists()


def test_a_run_that_dies_resumes_to_the_same_bits(tmp_path, monkeypatch):
    rng, files = np.random.default_rng(0), [tmp_path / f"{day}.csv" for day in range(3)]
    for file in files:
        users = rng.integers(0, 50, 3000)
        frame = {"user": users, "price": rng.random(3000), "click": users % 2}
        pd.DataFrame(frame).to_csv(file, index=False)
    task = ranking.Task(files, "click", ["user"], {"user": 100}, ["price"])
    unbroken = ranking.train(task, tmp_path / "unbroken", save_every=4)

    calls, step = itertools.count(), ranking.train_step
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ranking, "train_step", lambda *x: step(*x) if next(calls) < 9 else sys.exit())
        ranking.train(task, tmp_path / "broken", save_every=4)
    resumed = ranking.train(task, tmp_path / "broken", save_every=4)

    def weights(run):
        like = {"model": ranking.Ranker(task, None, nnx.Rngs(1))}
        model = snx.restore(tmp_path / run / "checkpoint", like)["model"]
        return model.embed.get_table("user"), jax.tree.leaves((model.hidden, model.up))

    assert jax.tree.all(jax.tree.map(np.array_equal, weights("broken"), weights("unbroken")))
    assert resumed.model.tolist() == pytest.approx(unbroken.model.tolist())
    assert unbroken.model[2] > 0.9
