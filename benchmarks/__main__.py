"""Measures everything in docs/performance.md that a CPU can time, one benchmark after another.

python -m benchmarks --torch_python .venv-peers/bin/python
"""

import subprocess
import sys

from absl import app, flags

flags.DEFINE_string("torch_python", None, "A Python that has TorchRec and pyarrow.", required=True)


def main(_):
    peers = f"--torch_python={flags.FLAGS.torch_python}"
    commands = [
        ["job", peers],
        ["startup"],
        ["step", peers, "--seconds=0.1"],
        ["exchange", peers],
        ["vocabulary", peers],
        ["eviction", peers],
        ["inputs"],
        ["serving"],
        ["operations"],
        ["checkpoints", "--gib=2", "--rounds=1"],
        ["stores"],
    ]
    failed = []
    for name, *arguments in commands:
        print(f"\n## {name}\n", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *arguments]).returncode:
            failed.append(name)
    sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    app.run(main)
