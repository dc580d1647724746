"""Damage is noticed, and a save that fails leaves the last checkpoint and nothing else."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import sparse_nnx as snx
from sparse_nnx.checkpoint import files, packs
from tests.helpers import ADAGRAD, ROOT, assert_close, contents, feature, init, mesh_of, normal


@pytest.fixture(scope="module")
def tree():
    both = init(feature("a", 8, 4, ADAGRAD), feature("b", 8, 4, ADAGRAD), mesh=mesh_of(2))
    return {"both": both, "w": jnp.asarray(normal(4, 4)), "epoch": 3}


def visible(tree):
    return contents(*tree["both"]), tree["w"], tree["epoch"]


def names(folder):
    return sorted(x.name for x in folder.iterdir())


@pytest.fixture
def unpacked(monkeypatch):
    monkeypatch.setattr(packs, "SMALL_PART_BYTES", 0)


@pytest.mark.parametrize("small_part, count", [(0, 10), (65, 2)])
def test_damage_to_any_file_raises_or_does_no_harm(tree, tmp_path, monkeypatch, small_part, count):
    monkeypatch.setattr(packs, "SMALL_PART_BYTES", small_part)
    snx.save(tmp_path, tree)
    rng, paths = np.random.default_rng(0), sorted(x for x in tmp_path.rglob("*") if x.is_file())
    assert len(paths) == count
    for file, neighbour in zip(paths, np.roll(paths, 1), strict=True):
        good = file.read_bytes()
        versions = [good[:-1], b"", good[16:32] + good[:16] + good[32:], neighbour.read_bytes()]
        for at in rng.integers(len(good), size=150 if file.suffix else 3):
            versions.append(good[:at] + bytes([good[at] ^ 1 << rng.integers(8)]) + good[at + 1 :])
        for bad in versions:
            file.write_bytes(bad)
            try:
                restored = snx.restore(tmp_path, tree)
            except ValueError as error:
                assert str(file) in str(error) or "newer than" in str(error)
            else:
                assert_close(visible(restored), visible(tree), 0)
        file.write_bytes(good)


def edit(folder, old, new):
    (folder / "manifest.json").write_text((folder / "manifest.json").read_text().replace(old, new))


@pytest.mark.parametrize(
    "damage, message",
    [
        (shutil.rmtree, "No checkpoint at"),
        (lambda f: edit(f, '"version": 4', '"version": 5'), "version 5, newer"),
        (lambda f: edit(f, '"version": 4', '"version": 1'), "the manifest.*checksum"),
        (lambda f: edit(f, '"step": 0', '"step": 4'), "the manifest.*checksum"),
        (lambda f: shutil.rmtree(f / "data-1"), "weights of table 'a'.*missing"),
        (lambda f: (f / "data-1" / "3-0-1").write_bytes(b""), "accumulator of table 'b'.*trunc"),
        (lambda f: (f / "data-1" / "4-0").write_bytes(bytes(72)), "'w'.*checksum"),
    ],
)
def test_the_error_names_what_is_damaged(tree, unpacked, tmp_path, damage, message):
    snx.save(tmp_path, tree)
    damage(tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        snx.restore(tmp_path, tree)


def test_version_1_is_checked_by_its_own_sum(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "checkpoints" / "v1", tmp_path / "v1")
    like = init(feature("item", 5, 2))[0]
    edit(folder, '"checksum": 0', '"checksum": 1')
    with pytest.raises(ValueError, match="weights of table 'item'.*checksum"):
        snx.restore(folder, like)
    shutil.rmtree(folder / "data-1" / "0")
    with pytest.raises(ValueError, match="weights of table 'item'.*missing"):
        snx.restore(folder, like)


@pytest.mark.parametrize("failing", ["pack-0-0", files.DRAFT])
def test_a_failed_save_cleans_up(tree, tmp_path, monkeypatch, failing):
    def write(path, *chunks, write=files.write_file):
        write(path, *chunks)
        if path.name == failing:
            raise OSError("No space left on device")

    old = shutil.copytree(ROOT / "tests" / "checkpoints" / "v1", tmp_path / "old")
    with monkeypatch.context() as patch:
        patch.setattr(files, "write_file", write)
        for folder in (old, old, tmp_path / "new"):
            with pytest.raises(OSError, match="No space"):
                snx.save(folder, tree)
    assert names(old) == ["data-1", "manifest.json"] and not names(tmp_path / "new")
    assert snx.restore(old, {"epoch": 0}) == {"epoch": 7}
    snx.save(old, tree)
    assert names(old) == ["data-2", "manifest.json"]
    assert json.loads((old / "manifest.json").read_text())["version"] == 4


def test_a_full_disk_leaves_no_draft(tmp_path, monkeypatch):
    def write(path, *_):
        path.touch()
        raise OSError("No space left on device")

    snx.save(tmp_path, {"step": 1, "w": np.ones(2)})
    monkeypatch.setattr(files, "write_file", write)
    with pytest.raises(OSError, match="No space"):
        snx.save(tmp_path, {"step": 2})
    assert names(tmp_path) == ["data-1", "manifest.json"]
