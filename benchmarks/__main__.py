"""The kernels and the start of a run, each beside its peer. Run it on an idle machine."""

import argparse

from benchmarks import lyapunov_speed, manifold_accuracy, manifold_speed, startup
from benchmarks.table import print_table

PARTS = {
    "lyapunov": lyapunov_speed.rows,
    "flows": manifold_speed.rows,
    "fits": manifold_accuracy.rows,
    "startup": startup.rows,
    "seeds": manifold_accuracy.seed_rows,
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS)[:-1])
parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
parser.add_argument("--quick", action="store_true", help="fewer images, clouds and rounds")
options = parser.parse_args()
rows = (row for part in options.only for row in PARTS[part](options.device, options.quick))
print_table(rows, options.device)
