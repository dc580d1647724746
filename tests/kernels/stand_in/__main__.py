"""Runs a module or a script on the stand-in card.

python -m tests.kernels.stand_in sparse_nnx.check --notime --here cuda
"""

import runpy
import sys

from tests.kernels import stand_in

stand_in.install()
del sys.argv[0]
run = runpy.run_path if sys.argv[0].endswith(".py") else runpy.run_module
run(sys.argv[0], run_name="__main__")
