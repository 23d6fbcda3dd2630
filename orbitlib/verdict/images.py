"""What the verdict says of one Lyapunov run by itself: its accuracy, and where it is sensitive.

Statistics are over finite, converged exponents, and copies of an image count once in a test.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from scipy.special import fdtrc, ndtri

from orbitlib.verdict.comparison import MEASURE, SOLVER_TOLERANCE
from orbitlib.verdict.phrases import labels_of, many, name, names, sentences
from orbitlib.verdict.run_tables import Row, RunTables
from orbitlib.verdict.standouts import find_standouts, least_accurate
from orbitlib.verdict.verdict import Finding, Level


def load_images(tables: RunTables) -> None:
    """Make the table `images`, with null for any number that is not finite, and its views `usable`,
    of images with an exponent, and `distinct_images`, in which copies count once."""
    tables.use("lyapunov").connection.execute(
        f"""
        CREATE OR REPLACE TEMP MACRO finite(x) AS if(isfinite(x), x, NULL);
        CREATE OR REPLACE TEMP TABLE images AS
        SELECT path, label, sha256, depth, predicted_label, correct,
               finite(confidence) AS confidence, finite(label_probability) AS label_probability,
               finite(perturbation_exponent) AS perturbation, finite({MEASURE}) AS growth,
               finite(margin) AS margin, finite(boundary_distance) AS boundary_distance,
               if(converged, finite(exponent), NULL) AS exponent,
               row_number() OVER (PARTITION BY coalesce(sha256, path), label ORDER BY path) AS copy
        FROM lyapunov;
        CREATE OR REPLACE TEMP VIEW usable AS FROM images WHERE exponent IS NOT NULL;
        CREATE OR REPLACE TEMP VIEW distinct_images AS FROM images WHERE copy = 1;
        """
    )


def describe_images(tables: RunTables) -> Iterator[Finding]:
    yield from _overall_accuracy(tables)
    load_images(tables)
    yield from _weak_classes(tables)
    yield from _sensitivity(tables)
    yield from _boundary_link(tables)
    yield from _doubtful_label(tables)


def _overall_accuracy(tables: RunTables) -> Iterator[Finding]:
    sql = """
        SELECT round(sum(accuracy * (count + excluded)))::BIGINT, sum(count + excluded)::BIGINT
        FROM lyapunov_classes WHERE accuracy IS NOT NULL
    """
    right, images = tables.use("lyapunov_classes").row(sql).values()
    if images:
        headline = f"Accuracy is {right / images:.1%}: {right:,} of {many(images, 'image')}"
        numbers = {"accuracy": right / images, "images": images}
        yield Finding("overall_accuracy", Level.OK, headline, numbers=numbers)


def _weak_classes(tables: RunTables) -> Iterator[Finding]:
    classes = tables.rows(
        """
        SELECT label, count(*) AS count, count(*) FILTER (correct) AS "right"
        FROM distinct_images WHERE correct IS NOT NULL GROUP BY label ORDER BY label
        """
    )
    if below := least_accurate(classes):
        worst = below[0]
        headline = f"Accuracy is lowest in {names(below)}"
        detail = f"It is {worst.mean:.1%} in {name(worst.label)}, and {worst.rest:.1%} in the rest."
        yield Finding("weak_classes", Level.OK, headline, detail, {"below": labels_of(below)})


def _sensitivity(tables: RunTables) -> Iterator[Finding]:
    tops = tables.rows("FROM usable ORDER BY exponent DESC, path LIMIT 1")
    if not tops:
        if tables.run.rows and tables.run.settings.get("top_k") != 0:
            detail = "None has a finite value that converged. Check the model's weights."
            yield Finding("sensitivity", Level.CHANGED, "No image has an exponent", detail)
        return
    (top,) = tops
    values = "SELECT label, path AS key, exponent AS x FROM distinct_images WHERE x IS NOT NULL"
    found = find_standouts(tables, values, SOLVER_TOLERANCE / (top["depth"] or 1))
    image = f"The most sensitive image is {top['path']}"
    if not found.tested:
        yield Finding("sensitivity", Level.OK, image, f"Its exponent is {top['exponent']:.4g}.")
        return
    headline, means = "No class is clearly more sensitive than the rest", ""
    if found.above:
        first = found.above[0]
        headline = f"Sensitivity is highest in {names(found.above)}"
        means = (
            f"The mean exponent is {first.mean:.4g} in {name(first.label)}, and "
            f"{first.rest:.4g} in the rest"
        )
    anova = _anova(tables)
    detail = sentences(
        means,
        found.below and f"It is lowest in {names(found.below)}",
        anova.get("p_value", 1) < 0.01
        and f"Classes explain {anova['explained']:.0%} of its variance",
        f"{image}, at {top['exponent']:.4g}",
    )
    yield Finding("sensitivity", Level.OK, headline, detail, found.numbers | anova)


def _anova(tables: RunTables) -> Row:
    """One-way analysis of variance. `explained` is ε², which many small classes do not inflate."""
    count, groups, squares, total = tables.row(
        """
        SELECT coalesce(sum(n), 0)::BIGINT, count(*), sum((n - 1) * variance),
               (SELECT var_samp(exponent) FROM usable)
        FROM (SELECT count(*) AS n, var_samp(exponent) AS variance FROM usable GROUP BY label)
        """
    ).values()
    if not (1 < groups < count and total):
        return {}
    within = squares / (count - groups)
    between = max(0.0, total * (count - 1) - squares) / (groups - 1)
    p_value = float(fdtrc(groups - 1, count - groups, between / within)) if within else 0.0
    return {"explained": max(0.0, 1 - within / total), "p_value": p_value}


def _boundary_link(tables: RunTables) -> Iterator[Finding]:
    """The dynamics paper conjectures that sensitive images lie near other classes. Without
    --boundary, the logit margin stands in for the distance."""
    links = {column: _spearman(tables, column) for column in ("boundary_distance", "margin")}
    if not (links := {column: link for column, link in links.items() if link}):
        return
    column, link = next(iter(links.items()))
    near, far = "lie nearer to other classes", "lie farther from other classes"
    if column == "margin":
        near, far = "have narrower margins", "have wider margins"
    headline = f"Sensitive images do not clearly {near}"
    if link["ci_high"] < 0 or link["ci_low"] > 0:
        headline = f"Sensitive images {near if link['rho'] < 0 else far}"
    each = " and ".join(
        f"{link['rho']:+.2f} with {column} (95% interval {link['ci_low']:+.2f} to "
        f"{link['ci_high']:+.2f})"
        for column, link in links.items()
    )
    detail = f"The exponent's rank correlation is {each}."
    yield Finding("boundary_link", Level.OK, headline, detail, links)


def _spearman(tables: RunTables, column: str) -> Row:
    """The rank correlation of the exponent and a column, with Bonett and Wright's 95% interval.
    Ties share their mean rank."""
    rank = "rank() OVER (ORDER BY {0}) + (count(*) OVER (PARTITION BY {0}) - 1) / 2".format
    count, rho = tables.row(
        f"""
        SELECT count(*), corr(a, b) FROM (
            SELECT {rank("exponent")} AS a, {rank(column)} AS b
            FROM distinct_images WHERE exponent IS NOT NULL AND {column} IS NOT NULL)
        """
    ).values()
    if count < 4 or rho is None or math.isnan(rho):
        return {}
    centre = math.atanh(max(-1 + 1e-12, min(1 - 1e-12, rho)))
    # A few images can be in perfect order by chance, where this interval would have no width.
    half = ndtri(0.975) * math.sqrt((1 + rho**2 / 2) / (count - 3)) if count > 5 else math.inf
    return {"rho": rho, "ci_low": math.tanh(centre - half), "ci_high": math.tanh(centre + half)}


def _doubtful_label(tables: RunTables) -> Iterator[Finding]:
    sql = """
        FROM distinct_images WHERE NOT correct AND label_probability IS NOT NULL
        ORDER BY label_probability, path LIMIT 1
    """
    for image in tables.rows(sql):
        headline = f"The label most likely to be wrong is that of {image['path']}"
        detail = (
            f"The model gives {name(image['label'])} a probability of "
            f"{image['label_probability']:.2g}, and takes it for {name(image['predicted_label'])}."
        )
        yield Finding("doubtful_label", Level.OK, headline, detail, {"path": image["path"]})
