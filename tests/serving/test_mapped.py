"""`restore(mapped=)`, against a plain restore."""

import pathlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparse_nnx as snx
from tests.helpers import feature, holding, init, mesh_of, normal, random_ids


def like(dtype=np.float32, **options):
    features = feature("a", 301, 20, None, dtype=dtype), feature("b", 9, 20, None, dtype=dtype)
    return jax.eval_shape(lambda: init(*features, **options)[0])


def save(path, seed=0):
    snx.save(
        path,
        init(holding(a := normal(301, 20, seed=seed), name="a"), holding(normal(9, 20), name="b"))[
            0
        ],
    )
    return a


@pytest.mark.parametrize("dtype, shards", [(np.float32, None), (jnp.int8, 3), (jnp.bfloat16, None)])
def test_tables_are_views_of_the_files(tmp_path, dtype, shards):
    save(tmp_path / "saved")
    abstract = like(dtype, mesh=shards and mesh_of(shards))
    ids = {"a": random_ids(301, 9, 3), "b": [8]}
    loaded = snx.restore(tmp_path / "saved", abstract, strict=False)
    mapped = snx.restore(tmp_path / "saved", abstract, strict=False, mapped=tmp_path / "cache")
    jax.tree.map(np.testing.assert_array_equal, mapped(ids), loaded(ids))
    maps = pathlib.Path("/proc/self/maps").read_text().splitlines()
    starts = {int(line.split("-")[0], 16) for line in maps if f"{tmp_path}/cache" in line}
    assert {
        x.data.unsafe_buffer_pointer() for x in jax.tree.leaves(mapped)[0].addressable_shards
    } <= starts


def test_files_are_used_again_only_if_they_match(tmp_path):
    def restored():
        return np.array(snx.restore(tmp_path / "saved", like(), mapped=tmp_path).get_table("a"))

    table = save(tmp_path / "saved")
    np.testing.assert_array_equal(restored(), table)
    (file,) = tmp_path.glob("*.rows")
    inode = file.stat().st_ino
    restored()
    assert file.stat().st_ino == inode
    for damage in (
        lambda: file.write_bytes(b"x" * 64 + file.read_bytes()[64:]),
        lambda: file.write_bytes(b""),
        file.unlink,
    ):
        damage()
        np.testing.assert_array_equal(restored(), table)
    table = save(tmp_path / "saved", seed=1)
    np.testing.assert_array_equal(restored(), table)


def test_a_delta_does_not_change_the_files(tmp_path):
    tables, state = init(
        holding(np.zeros((301, 20)), name="a", track_changes=True),
        holding(np.zeros((9, 20)), name="b", track_changes=True),
    )
    snx.save(tmp_path / "saved", tables)
    snx.save_delta(tmp_path / "delta", tables.set_rows("a", [3], np.ones((1, 20))), state, since=0)
    for _ in range(2):
        served = snx.restore(tmp_path / "saved", like(), mapped=tmp_path)
        assert not served.get_table("a").any()
        assert snx.apply_delta(tmp_path / "delta", served, at=0)[0].get_table("a").sum() == 20


def test_the_files_of_checkpoints_that_are_gone_are_deleted(tmp_path):
    def serve(name):
        snx.restore(tmp_path / name, like(), mapped=cache)

    def is_cached(table):
        return any(table[3].tobytes() in file.read_bytes() for file in cache.iterdir())

    (cache := tmp_path / "cache").mkdir()
    (mine := cache / f"{'0' * 32}.rows").write_text("mine")
    tables = {name: save(tmp_path / name, seed) for seed, name in enumerate("abc", 1)}
    for name in tables:
        serve(name)
    running = snx.restore(tmp_path / "a", like(), mapped=cache)
    shutil.rmtree(tmp_path / "b")
    new = save(tmp_path / "a", seed=9)
    serve("a")
    assert [*map(is_cached, [*tables.values(), new])] == [False, False, True, True]
    assert mine.exists() and (running.get_table("a") == tables["a"]).all()
