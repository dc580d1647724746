"""What a row starts as when it is reset or given to a key."""

import jax
import jax.numpy as jnp
import pytest

import sparse_nnx as snx
from tests.helpers import feature, init


class Constant:
    def __init__(self, value):
        self.value = value

    def __call__(self, key, shape, dtype=jnp.float32):
        return jnp.full(shape, self.value, dtype)


class Hidden(Constant):
    __slots__ = ("value",)


@pytest.mark.parametrize(
    "make", [Constant, Hidden, lambda x: Constant(x).__call__], ids=["object", "slots", "method"]
)
def test_a_table_never_draws_with_the_initializer_of_another(make):
    @jax.jit
    def reset(tables, state):
        return state.reset_rows(tables, "t", [0], jax.random.key(0))[0].get_rows("t", 0)[0]

    assert [reset(*init(feature(initializer=make(x)))) for x in (1.0, 100.0)] == [1, 100]


def test_keyed_tables_of_one_stack_draw_with_their_own_initializers():
    values = {"a": 1.0, "b": 100.0}
    tables, state = init(*(feature(k, keyed=True, initializer=Constant(values[k])) for k in values))
    keys = dict.fromkeys(values, snx.as_keys([7]))
    tables, _ = state.admit(tables, keys, jax.random.key(0))
    assert {name: x[0, 0] for name, x in tables(keys).items()} == values


def test_equal_initializers_that_are_made_twice_give_one_structure():
    first, second = (init(feature(initializer=Constant(2.0)))[0] for _ in range(2))
    assert jax.tree.structure(first) == jax.tree.structure(second)
