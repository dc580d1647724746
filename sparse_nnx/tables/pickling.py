"""Leaves out of a pickle the initializers that can't go into one."""

import contextlib

import cloudpickle

from sparse_nnx.specs.feature import FeatureSpec
from sparse_nnx.specs.initializers import Unpicklable
from sparse_nnx.specs.stacking import with_fields

_MOST_INITIALIZER_BYTES = 2**16


def picklable(feature: FeatureSpec) -> FeatureSpec:
    """A user's initializer may hold anything, such as an open file or a whole table."""
    table = feature.table_spec
    with contextlib.suppress(Exception):  # Pickling runs the objects' own code.
        if len(cloudpickle.dumps(table.initializer)) <= _MOST_INITIALIZER_BYTES:
            return feature
    return with_fields(feature, table_spec=with_fields(table, initializer=Unpicklable()))
