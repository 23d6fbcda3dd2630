"""Answers about a fit run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from orbitlib.report.answers import Answer
from orbitlib.verdict.fit_quality import FitQuality
from orbitlib.verdict.phrases import many, name, names, sentences
from orbitlib.verdict.run_tables import Row
from orbitlib.verdict.standouts import Standouts
from orbitlib.verdict.verdict import Finding, Level

_HEADLINES = {
    "no_surface": "No: the cloud is no surface",
    "misses_tolerance": "It misses its tolerance",
    "worse_than_pca": "Worse than PCA",
    "like_pca": "About as good as PCA",
    "loose": "Only a loose fit",
    "fair": "A fair fit",
    "close": "Yes, a close fit",
}


def movement_answers(findings: Iterable[Finding]) -> Iterator[Answer]:
    for found in findings:
        if found.topic == "registration":
            yield Answer("Do the scans line up?", found.headline, found.detail, "warn")
        else:
            is_still = found.level is Level.OK
            yield Answer(
                "What moved?", found.headline, found.detail, "good" if is_still else "plain"
            )


def fit_answers(found: FitQuality, data: Row) -> Iterator[Answer]:
    charts = data["overall"]["charts"]
    question = f"Is the {'atlas' if charts else 'manifold'} good?"
    if found.verdict == "unjudged":
        detail = f"Of {many(found.fits, 'fit')}, none has held-out points to judge it by."
        yield Answer(question, "It cannot be judged", detail, "warn")
        return
    yield _quality(question, found, charts)
    if found.fits > 1 or data["overall"]["classes"] > 1 or data["worst"]:
        yield _worst(found.standouts, data)


def _quality(question: str, found: FitQuality, charts: int | None) -> Answer:
    relative, error, verdict = found.relative_error or 0, found.test_error, found.verdict
    pca, planes = found.pca_error, found.local_pca_error
    unit = f" {found.unit}" if found.unit else ""
    detail = sentences(
        f"Held-out points lie {error:.3g}{unit} from "
        + (f"its {many(charts, 'chart')}" if charts else "it")
        + f", {relative:.{1 if relative >= 0.01 else 3}%} of the cloud's radius",
        planes
        and error
        and f"Local PCA's error is {planes:.3g}{unit}, {planes / error:,.2f} times that",
        pca
        and error
        and not planes
        and f"PCA's error is {pca:.3g}{unit}, {pca / error:,.1f} times that",
        found.overfits and f"Training points lie much closer, at {found.train_error:.3g}{unit}",
        verdict == "misses_tolerance"
        and f"95% lie within {found.p95_error:.3g}{unit}, not the {found.tolerance:g} asked for",
    )
    if verdict not in ("close", "fair"):
        return Answer(question, _HEADLINES[verdict], detail, "warn")
    if found.local_pca_is_closer:
        return Answer(question, f"A {verdict} fit, but local PCA is closer", detail, "warn")
    return Answer(question, _HEADLINES[verdict], detail, "good")


def _worst(found: Standouts, data: Row) -> Answer:
    question, overall = "Where does it fit worst?", data["overall"]
    is_per_class = overall["fits"] > 1
    counts = ""
    if is_per_class and (overall["pca_fallback"] or overall["too_small"]):
        counts = (
            f"Of {overall['fits']:,} classes, {overall['pca_fallback']:,} fell back to PCA and "
            f"{overall['too_small']:,} had too few points"
        )
    if not data["worst"]:
        detail = "The run kept no points (--points) to test the classes by"
        return Answer(question, "Classes were not tested", sentences(detail, counts))
    point = data["worst"][0]
    where = f"row {point['row']} of {point['source']}" + (f" ({point['id']})" * bool(point["id"]))
    farthest = (
        f"The farthest point is {where}, at {point['error']:.3g} {overall['unit'] or ''}".strip()
    )
    if not found.tested:
        return Answer(question, point["id"] or f"Row {point['row']}", sentences(farthest, counts))
    if not found.above:
        none = "No class's held-out error is a tenth above the rest's, beyond chance"
        return Answer(question, "No class stands out", sentences(none, farthest, counts))
    first = found.above[0]
    measure, form = ("relative error", ".2%") if is_per_class else ("held-out error", ".3g")
    mean = (
        f"The {measure} of {name(first.label)} is {first.mean:{form}}, against "
        f"{first.rest:{form}} for the rest, which is beyond chance"
    )
    return Answer(question, names(found.above), sentences(mean, farthest, counts))
