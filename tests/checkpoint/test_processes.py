"""Tests that need real processes. Run as a script, this file is those processes."""

import itertools
import os
import pathlib
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

ROOT = pathlib.Path(__file__).parents[2]


def start(*args, module="tests.checkpoint.test_processes"):
    command = [sys.executable, "-m", module, *map(str, args)]
    return subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def finish(*processes, expected=0):
    try:
        for process in processes:
            output, _ = process.communicate(timeout=240)
            assert process.returncode == expected, output
    finally:
        for process in processes:
            process.kill()


def fresh(tracked=False, **options):
    from tests.helpers import ADAM, feature, init

    fields = {"max_ids_per_partition": 2, "invalid_ids": "pad", "track_changes": tracked}
    return init(feature("t", 53, 6, ADAM, **fields), **options)


def steps(both, seeds, place=lambda x: x):
    from tests.helpers import normal, random_ids, train

    for seed in seeds:
        both = train(
            *both,
            {"t": place(random_ids(55, 8, 3, seed=seed))},
            {"t": place(normal(8, 6, seed=seed))},
        )[:2]
    return both


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def join_two_hosts(rank, port):
    """Returns a mesh with two devices of each."""
    import jax

    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        2,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        initialization_timeout=120,
    )
    return jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))


def train_and_ship(rank, port, folder):
    rank = int(rank)
    mesh = join_two_hosts(rank, port)
    import jax

    import sparse_nnx as snx

    def own_half(x):
        return jax.make_array_from_process_local_data(
            jax.NamedSharding(mesh, jax.P("x")), np.split(x, 2)[rank]
        )

    for seeds in ([0], [1, 2]):
        tree = {
            "both": fresh(True, mesh=mesh),
            "dense": own_half(np.arange(4.0)),
            "local": fresh()[0],
        }
        tree = snx.restore(folder, tree) if seeds[0] else tree
        snx.save(folder, tree := tree | {"both": steps(tree["both"], seeds, own_half)})

    snx.save_delta(f"{folder}-delta", *tree["both"], since=0)
    served, at = snx.apply_delta(f"{folder}-delta", fresh(mesh=mesh)[0], at=0)
    assert at == 3 and (served.get_table("t") == tree["both"][0].get_table("t")).all()
    assert sum(len(ids) for ids, _ in served.iter_rows("t")) == (27, 26)[rank]
    return tree


def host(rank, port, folder):
    tree, rank = train_and_ship(rank, port, folder), int(rank)
    import orbax.checkpoint as ocp

    import sparse_nnx as snx
    from sparse_nnx.checkpoint import files
    from sparse_nnx.checkpoint import manager as handlers

    def full_disk(*_):
        raise OSError("No space left on device")

    with ocp.CheckpointManager(f"{folder}-managed") as manager:
        manager.save(0, args=snx.SaveArgs(tree))
        assert manager.wait_until_finished() or manager.restore(0, args=snx.RestoreArgs(tree))
    alone = ocp.options.MultiprocessingOptions(
        primary_host=rank, active_processes={rank}, barrier_sync_key_prefix=f"alone{rank}"
    )
    os.mkdir(own := f"{folder}-alone{rank}")
    options = ocp.CheckpointManagerOptions(multiprocessing_options=alone, create=False)
    handlers._SECONDS_FOR_FIRST_HOST = 1
    with ocp.CheckpointManager(own, options=options) as manager:
        manager.save(0, args=snx.SaveArgs({"w": np.full(2, rank)}))
        manager.wait_until_finished()
        found = manager.restore(0, args=snx.RestoreArgs({"w": np.full(2, 9)}))
        assert found["w"].tolist() == [rank, rank]
    if rank:
        files.write_file = full_disk
    with pytest.raises(OSError if rank else RuntimeError, match="No space"):
        snx.save(folder, tree)
    manager = ocp.CheckpointManager(f"{folder}-managed")
    with pytest.raises(OSError if rank else RuntimeError, match="No space"):
        manager.save(1, args=snx.SaveArgs(tree))
        manager.wait_until_finished()


def killed_at_every_write(folder):
    """A kill leaves the files as they are, so this keeps a copy of them after each change."""
    import orbax.checkpoint as ocp

    import sparse_nnx as snx
    from sparse_nnx.checkpoint import files
    from sparse_nnx.checkpoint import folder as generations

    run, copies = pathlib.Path(folder, "run"), itertools.count()
    snx.save(run / "plain", {"both": fresh(), "day": 0})
    manager = ocp.CheckpointManager(
        run / "managed", options=ocp.CheckpointManagerOptions(max_to_keep=1)
    )
    manager.save(0, args=snx.SaveArgs({"both": fresh(), "day": 0}))
    manager.wait_until_finished()

    def copying(function):
        def wrapped(*args):
            shutil.copytree(run, f"{folder}/{next(copies)}")
            function(*args)
            shutil.copytree(run, f"{folder}/{next(copies)}")

        return wrapped

    write, files._THREADS = files.write_file, 1
    files.write_file, generations._remove = copying(write), copying(generations._remove)
    snx.save(run / "plain", tree := {"both": steps(fresh(), [0]), "day": 1})
    manager.save(1, args=snx.SaveArgs(tree))
    manager.close()
    files.write_file = lambda *args: write(*args) or os.kill(os.getpid(), signal.SIGKILL)
    snx.save(run / "plain", {"both": fresh(), "day": 0})


def killed_in_a_delta(folder):
    import sparse_nnx as snx
    from sparse_nnx.checkpoint import files

    write = files.write_file
    files.write_file = lambda *args: write(*args) or os.kill(os.getpid(), signal.SIGKILL)
    snx.save_delta(folder, *steps(fresh(True), [0]), since=0)


def test_two_hosts_equal_one_and_it_resumes_from_them(tmp_path):
    import sparse_nnx as snx
    from tests.helpers import assert_close, contents

    port = free_port()
    finish(*(start("host", rank, port, tmp_path) for rank in range(2)))
    restored = snx.restore(tmp_path, {"both": fresh(True), "dense": np.zeros(4, np.float32)})
    assert restored["dense"].tolist() == [0, 1, 2, 3]
    assert sorted(x.name for x in tmp_path.iterdir()) == ["data-2", "manifest.json"]
    served, _ = snx.apply_delta(f"{tmp_path}-delta", fresh()[0], at=0)
    assert_close(served.get_table("t"), steps(fresh(), range(3))[0].get_table("t"))
    assert_close(contents(*steps(restored["both"], [3])), contents(*steps(fresh(True), range(4))))


@pytest.mark.once
def test_a_killed_writer_leaves_a_whole_checkpoint(tmp_path):
    import orbax.checkpoint as ocp

    import sparse_nnx as snx
    from tests.helpers import assert_close, contents

    finish(start("killed_at_every_write", tmp_path), expected=-signal.SIGKILL)
    like, days = {"both": fresh(), "day": 0}, [contents(*fresh()), contents(*steps(fresh(), [0]))]
    assert len(copies := list(tmp_path.iterdir())) == 15
    for copy in copies:
        with ocp.CheckpointManager(copy / "managed") as manager:
            managed = manager.restore(manager.latest_step(), args=snx.RestoreArgs(like))
        for found in (snx.restore(copy / "plain", like), managed):
            assert_close(contents(*found["both"]), days[found["day"]], 0)
        snx.save(copy / "plain", like)
        assert len(list((copy / "plain").iterdir())) == 2


@pytest.mark.once
def test_a_killed_writer_leaves_no_partial_delta(tmp_path):
    import sparse_nnx as snx
    from tests.helpers import assert_close

    finish(start("killed_in_a_delta", tmp_path), expected=-signal.SIGKILL)
    with pytest.raises(FileNotFoundError):
        snx.apply_delta(tmp_path, fresh()[0], at=0)
    snx.save_delta(tmp_path, *(both := steps(fresh(True), [0])), since=0)
    served, _ = snx.apply_delta(tmp_path, fresh()[0], at=0)
    assert_close(served.get_table("t"), both[0].get_table("t"), 0)


if __name__ == "__main__":
    signal.alarm(300)
    globals()[sys.argv[1]](*sys.argv[2:])
