"""What is compiled follows the stacks, and not their tables or the sizes of a day."""

import contextlib
import os
import re
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import sparse_nnx as snx
from tests.helpers import ADAGRAD, ROOT, feature, init, mesh_of, train


@contextlib.contextmanager
def programs():
    """The names of the programs that are compiled meanwhile, or read from the cache."""
    names = []

    def listen(event, _, fun_name=None, **__):
        names.extend([fun_name] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def keyed_features(count, first_size):
    fields = {"keyed": True, "track_changes": True, "initializer": nnx.initializers.normal(0.1)}
    return [feature(f"t{i}", first_size + 37 * i, 8, ADAGRAD, **fields) for i in range(count)]


@jax.jit
def step(model, optimizer, keys):
    optimizer.admit(model, keys)
    optimizer.update(model, snx.grad(lambda m: sum(m(keys).values()).sum())(model))
    return model, optimizer


def days(folder, features, new_keys):
    """Trains and ships a delta for each number of new keys. Gives what each day compiled."""
    model = snx.EmbedCollection(features, rngs=nnx.Rngs(0))
    optimizer, served, at = snx.Optimizer(model, optax.sgd(0.1)), nnx.clone(model, arrays=True), 0
    for count in new_keys:
        keys = {x.name: snx.as_keys(np.arange(5000) % count) for x in features}
        with programs() as names:
            model, optimizer = step(model, optimizer, keys)
            snx.save_delta(folder, model, optimizer, since=at)
            served, at = snx.apply_delta(folder, served, at=at)
            assert all(served.vocabulary(x.name).size == count for x in features)
        yield names


def test_more_tables_initialize_with_no_more_programs():
    def count(tables):
        with programs() as names:
            init(*keyed_features(tables, 100))
        return len(names)

    count(2)  # Some programs are the same for all.
    assert count(12) <= count(3)


def test_a_step_has_no_kernel_for_each_table():
    def kernels(count):
        features = [feature(f"t{i}", 50 + i, 8, ADAGRAD) for i in range(count)]
        ids = {x.name: np.zeros((64, 3), np.int32) for x in features}
        d_out = dict.fromkeys(ids, np.ones((64, 8), np.float32))
        text = train.lower(*init(*features, backend="cpu"), ids, d_out).compile().as_text()
        return len(re.findall(r" fusion\(", text))

    assert kernels(40) < kernels(4) + 18


@pytest.mark.once
def test_a_delta_compiles_once_for_a_stack_and_a_later_one_not_at_all(tmp_path):
    first, *later = days(tmp_path, keyed_features(3, 6000), [3, 300, 5000])
    assert first.count("jit(_write)") == 1 and later == [[], []]


@pytest.mark.once
def test_another_process_finds_every_program_in_the_cache(tmp_path):
    code = f"""
import jax
from tests.tables.test_compilations import days, keyed_features
jax.config.update("jax_compilation_cache_dir", {str(tmp_path / "cache")!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda event, **_: print(event.split("/")[-1]))
list(days({str(tmp_path / "delta")!r}, keyed_features(2, 100), [3]))
"""
    for seed in "12":  # The order of a set of names must not reach a program.
        environment, command = os.environ | {"PYTHONHASHSEED": seed}, [sys.executable, "-c", code]
        events = subprocess.check_output(command, cwd=ROOT, env=environment, text=True, timeout=300)
    assert events.count("compile_requests_use_cache") == events.count("cache_hits") > 10


@pytest.mark.parametrize("explicit", [False, True])
def test_a_model_that_is_made_under_its_mesh_compiles_its_step_once(explicit):
    mesh = mesh_of(2, explicit=explicit)
    with jax.set_mesh(mesh):
        embed = snx.Embed(9, 4, mesh=mesh, rngs=nnx.Rngs(0))
        model = nnx.Sequential(embed, nnx.Linear(4, 1, rngs=nnx.Rngs(0)))
        both = model, snx.Optimizer(model, optax.adam(0.1))

    @jax.jit
    def plain_step(model, optimizer):
        optimizer.update(model, snx.grad(lambda m: m(np.arange(4)).sum())(model))
        return model, optimizer

    with programs() as names:
        plain_step(*plain_step(*both))
    assert names == ["jit(plain_step)"]
