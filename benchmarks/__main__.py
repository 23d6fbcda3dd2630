"""The kernels and the start of a run, each beside its peer. Run it on an idle machine."""

import argparse

from benchmarks import startup
from benchmarks.lyapunov import entropy, fragility, misses
from benchmarks.lyapunov import speed as lyapunov_speed
from benchmarks.manifold import accuracy as manifold_accuracy
from benchmarks.manifold import atlas, change, claims, dimension, ground, many_columns, motions
from benchmarks.manifold import speed as manifold_speed
from benchmarks.table import print_table

PARTS = {
    "lyapunov": lyapunov_speed.rows,
    "models": lyapunov_speed.general_rows,
    "entropy": entropy.rows,
    "fragility": fragility.rows,
    "flows": manifold_speed.rows,
    "fits": manifold_accuracy.rows,
    "motions": motions.rows,
    "dimension": dimension.rows,
    "claims": claims.rows,
    "atlases": atlas.rows,
    "columns": many_columns.rows,
    "terrain": ground.rows,
    "change": change.rows,
    "startup": startup.rows,
    "seeds": manifold_accuracy.seed_rows,
    "misses": misses.rows,
}

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS)[:-2])
parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
parser.add_argument("--quick", action="store_true", help="fewer images, clouds and rounds")
options = parser.parse_args()
rows = (row for part in options.only for row in PARTS[part](options.device, options.quick))
print_table(rows, options.device)
