"""What a classifier gets right, and how near its images lie to other classes.

These read the tables `images` and `distinct_images` that `describe_sensitivity` makes.
"""

from __future__ import annotations

import math

from scipy.special import ndtri

from orbitlib.report.standouts import least_accurate
from orbitlib.report.tables import Row, RunTables

IMAGE = "path, label, sha256, exponent, margin, boundary_distance, predicted_label, correct"
_Z = float(ndtri(0.975))


def accuracy(tables: RunTables, limit: int) -> Row | None:
    """The least accurate classes first, with Wilson's interval and their commonest mistake."""
    counts = """
        SELECT label, count(*) AS count, count(*) FILTER (correct) AS "right"
        FROM {} WHERE correct IS NOT NULL GROUP BY label ORDER BY "right" / count, label
    """
    classes = tables.rows(counts.format("images"))
    if not classes:
        return None
    mistakes = tables.rows(
        """
        SELECT label, predicted_label AS mistake, count(*) AS mistaken FROM images WHERE NOT correct
        GROUP BY label, mistake
        QUALIFY row_number() OVER (PARTITION BY label ORDER BY mistaken DESC, mistake) = 1
        """
    )
    commonest = {row["label"]: row for row in mistakes}
    count, right = (sum(row[name] for row in classes) for name in ("count", "right"))
    return _share(right, count) | {
        "judged": len(classes),
        "below": least_accurate(tables.rows(counts.format("distinct_images"))),
        "classes": [
            row | _share(row["right"], row["count"]) | commonest.get(row["label"], {})
            for row in classes[:limit]
        ],
    }


def _share(right: int, count: int) -> Row:
    centre = (right + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    interval = {"ci_low": max(0.0, round(centre - half, 12)), "ci_high": min(1.0, centre + half)}
    return {"count": count, "right": right, "accuracy": right / count} | interval


def fragile(tables: RunTables, limit: int) -> list[Row]:
    return tables.rows(
        f"""
        SELECT {IMAGE} FROM distinct_images WHERE boundary_distance IS NOT NULL
        ORDER BY boundary_distance, path LIMIT $n
        """,
        n=limit,
    )


def link(tables: RunTables, column: str, limit: int) -> Row | None:
    """Spearman's ρ of the exponent and a column, with Bonett and Wright's 95% interval."""
    rows = f"distinct_images WHERE exponent IS NOT NULL AND {column} IS NOT NULL"
    ranks = ", ".join(
        f"rank() OVER (ORDER BY {name}) + (count(*) OVER (PARTITION BY {name}) - 1) / 2 AS {short}"
        for name, short in (("exponent", "a"), (column, "b"))
    )
    found = tables.row(
        f"SELECT count(*) AS count, corr(a, b) AS rho FROM (SELECT {ranks} FROM {rows})"
    )
    count, rho = found["count"], found["rho"]
    if count < 4 or rho is None or math.isnan(rho):
        return None
    centre = math.atanh(max(-1 + 1e-12, min(1 - 1e-12, rho)))
    # A few images can be in perfect order by chance, where this interval would have no width.
    half = _Z * math.sqrt((1 + rho**2 / 2) / (count - 3)) if count > 5 else math.inf
    return found | {
        "ci_low": math.tanh(centre - half),
        "ci_high": math.tanh(centre + half),
        "sample": tables.columns(
            f"""
            FROM (SELECT path, {column} AS x, exponent FROM {rows} ORDER BY hash(path) LIMIT $n)
            ORDER BY x, path
            """,
            n=limit,
        ),
        "trend": tables.columns(
            f"""
            SELECT median(x) AS x, median(exponent) AS exponent
            FROM (SELECT {column} AS x, exponent, ntile($n) OVER (ORDER BY x) AS slice FROM {rows})
            GROUP BY slice ORDER BY slice
            """,
            n=min(12, max(2, count // 40)),
        ),
    }
