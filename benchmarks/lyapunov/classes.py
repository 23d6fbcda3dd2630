"""How a stored job's entropy varies between and within classes, and what it goes with."""

import argparse

import pandas as pd
from scipy.stats import f_oneway, spearmanr

parser = argparse.ArgumentParser("python -m benchmarks.lyapunov.classes", description=__doc__)
parser.add_argument("store", help="of jobs with --entropy and --boundary")
table = pd.read_parquet(f"{parser.parse_args().store}/latest/lyapunov")

for model, rows in table.groupby("model"):
    noise = (rows["entropy_error"] / 2).pow(2).mean()
    print(f"{model}, {len(rows)} images; the estimate's own variance is under {noise:.2g}")
    for name in ("entropy", "expanding", "stable_rank", "exponent", "perturbation_exponent"):
        values, classes = rows[name], rows.groupby("label")[name]
        within, chance = classes.var().mean(), f_oneway(*(own for _, own in classes)).pvalue
        links = ", ".join(
            f"{other} {spearmanr(values, rows[other]).statistic:.2f}"
            for other in ("exponent", "perturbation_exponent", "margin", "boundary_distance")
        )
        print(
            f"  {name}: mean {values.mean():.4g}, variance {values.var():.3g}, within a class "
            f"{within:.3g}, between {1 - within / values.var():.0%} (p = {chance:.1g}); {links}"
        )
print(table.pivot(index="path", columns="model", values="entropy").corr("spearman"))
