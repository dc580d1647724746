"""Where the examples keep what a later run need not make again."""

import pathlib

import jax

FOLDER = pathlib.Path("~/.cache/sparse_nnx").expanduser()


def keep_compiled_programs() -> None:
    """Turns on JAX's compilation cache, in `FOLDER` unless JAX already has a directory for it."""
    if not jax.config.jax_compilation_cache_dir:
        jax.config.update("jax_compilation_cache_dir", str(FOLDER / "compiled"))
    # By default JAX keeps only programs that took a second, and start-up is many smaller ones.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
