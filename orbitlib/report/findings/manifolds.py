"""Answers about a fit run."""

from __future__ import annotations

from collections.abc import Iterator

from orbitlib.report.findings.words import Finding, many, name, names, sentences
from orbitlib.report.tables import Row

CLOSE_FIT = 0.02
FAIR_FIT = 0.1


def manifold_findings(data: Row) -> Iterator[Finding]:
    overall = data["overall"]
    question = f"Is the {'atlas' if overall['charts'] else 'manifold'} good?"
    if overall["relative_error"] is None:
        detail = f"Of {many(overall['fits'], 'fit')}, none has held-out points to judge it by."
        yield Finding(question, "It cannot be judged", detail, "warn")
        return
    yield _quality(question, overall)
    if overall["fits"] > 1 or overall["classes"] > 1 or data["worst"]:
        yield _worst(data)


def _quality(question: str, overall: Row) -> Finding:
    relative, error, train = (overall[n] for n in ("relative_error", "test_error", "train_error"))
    pca, planes, tolerance = (overall[n] for n in ("pca_error", "local_pca_error", "tolerance"))
    charts = overall["charts"]
    detail = sentences(
        f"Held-out points lie {error:.3g} from "
        + (f"its {many(charts, 'chart')}" if charts else "it")
        + f", {relative:.{1 if relative >= 0.01 else 3}%} of the cloud's radius",
        planes and error and f"Local PCA's error is {planes:.3g}, {planes / error:,.2f} times that",
        pca and error and not planes and f"PCA's error is {pca:.3g}, {pca / error:,.1f} times that",
        train and error > 1.5 * train and f"Training points lie much closer, at {train:.3g}",
    )
    if tolerance and (overall["p95_error"] or 0) > tolerance:
        missed = f"95% lie within {overall['p95_error']:.3g}, not the {tolerance:g} asked for"
        return Finding(question, "It misses its tolerance", sentences(detail, missed), "warn")
    if relative > CLOSE_FIT and pca and error > 0.9 * pca:
        answer = "Worse than PCA" if error > 1.1 * pca else "About as good as PCA"
        return Finding(question, answer, detail, "warn")
    if relative > FAIR_FIT:
        return Finding(question, "Only a loose fit", detail, "warn")
    fit = "close" if relative <= CLOSE_FIT else "fair"
    if planes and planes < 0.9 * error:
        return Finding(question, f"A {fit} fit, but local PCA is closer", detail, "warn")
    return Finding(question, "Yes, a close fit" if fit == "close" else "A fair fit", detail, "good")


def _worst(data: Row) -> Finding:
    question, overall, found = "Where does it fit worst?", data["overall"], data["standouts"]
    is_per_class = overall["fits"] > 1
    counts = (
        (overall["pca_fallback"] or overall["too_small"])
        and is_per_class
        and f"Of {overall['fits']:,} classes, {overall['pca_fallback']:,} fell back to PCA and "
        f"{overall['too_small']:,} had too few points"
    )
    if not data["worst"]:
        detail = "The run kept no points (--points) to test the classes by"
        return Finding(question, "Classes were not tested", sentences(detail, counts))
    point = data["worst"][0]
    where = f"row {point['row']} of {point['source']}" + (f" ({point['id']})" * bool(point["id"]))
    farthest = f"The farthest point is {where}, at {point['error']:.3g}"
    if not found["tested"]:
        return Finding(question, point["id"] or f"Row {point['row']}", sentences(farthest, counts))
    if not found["above"]:
        none = "No class's held-out error is a tenth above the rest's, beyond chance"
        return Finding(question, "No class stands out", sentences(none, farthest, counts))
    first = found["above"][0]
    measure, form = ("relative error", ".2%") if is_per_class else ("held-out error", ".3g")
    mean = (
        f"The {measure} of {name(first)} is {first['mean']:{form}}, against "
        f"{first['rest']:{form}} for the rest, which is beyond chance"
    )
    return Finding(question, names(found["above"]), sentences(mean, farthest, counts))
