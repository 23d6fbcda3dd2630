"""The answers at the top of the page, in words."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from orbitlib.report.tables import Row

CLOSE_FIT = 0.02
FAIR_FIT = 0.1


@dataclass(frozen=True)
class Finding:
    question: str
    answer: str
    detail: str
    tone: Literal["plain", "good", "warn", "bad"] = "plain"


def sensitivity_findings(data: Row) -> Iterator[Finding]:
    question, overall = "What is most sensitive?", data["overall"]
    if not overall["count"]:
        detail = f"{_many(overall['excluded'], 'image')} had no finite, converged exponent."
        yield Finding(question, "No image has an exponent", detail, "bad")
        return
    top, average = data["most"][0], f"{overall['mean']:.4g} over all images"
    image = f"The most sensitive image is {top['path']}, at {top['exponent']:.4g}."
    ranked = [row for row in data["classes"] if row["mean"] is not None]
    if len(ranked) > 1:
        detail = f"Mean exponent {ranked[0]['mean']:.4g} per layer, against {average}. {image}"
        yield Finding(question, _names(ranked[:3]), detail)
    else:
        detail = f"Its exponent is {top['exponent']:.4g} per layer, against {average}."
        yield Finding(question, top["path"], detail)
    if margin := data["margin"]:
        answer = "No clear link"
        if margin["ci_high"] < 0:
            answer = "Yes, weakly" if margin["rho"] > -0.3 else "Yes"
        elif margin["ci_low"] > 0:
            answer = "No, they have wider margins"
        yield Finding(
            "Do sensitive images lie near other classes?",
            answer,
            f"The rank correlation of exponent and logit margin is {margin['rho']:+.2f} "
            f"(95% interval {margin['ci_low']:+.2f} to {margin['ci_high']:+.2f}).",
        )


def manifold_findings(data: Row) -> Iterator[Finding]:
    question, overall = "Is the manifold good?", data["overall"]
    relative, error, pca = (overall[n] for n in ("relative_error", "test_error", "pca_error"))
    if relative is None:
        detail = f"Of {_many(overall['fits'], 'fit')}, none has held-out points to judge it by."
        yield Finding(question, "It cannot be judged", detail, "warn")
        return
    detail = f"Held-out points lie {error:.3g} from it, {relative:.1%} of the cloud's radius."
    if pca and error:
        detail += f" PCA's error is {pca:.3g}, {pca / error:,.1f} times as large."
    if overall["train_error"] and error > 1.5 * overall["train_error"]:
        detail += f" Training points lie much closer, at {overall['train_error']:.3g}."
    if relative <= CLOSE_FIT:
        yield Finding(question, "Yes, a close fit", detail, "good")
    elif pca and error > 0.9 * pca:
        yield Finding(question, "About as good as PCA", detail, "warn")
    elif relative <= FAIR_FIT:
        yield Finding(question, "A fair fit", detail, "good")
    else:
        yield Finding(question, "Only a loose fit", detail, "warn")

    where = "Where does it fit worst?"
    classes = [row for row in data["classes"] if _known(row["mean_error"])]
    if overall["fits"] > 1:
        fits = [fit for fit in data["fits"] if fit["relative_error"] is not None]
        detail = (
            f"Relative error {fits[0]['relative_error']:.1%} at worst. Of {overall['fits']:,} "
            f"classes, {overall['pca_fallback']:,} fell back to PCA and {overall['too_small']:,} "
            "had too few points."
        )
        yield Finding(where, _names(fits[: min(3, max(1, len(fits) // 2))]), detail)
    elif len(classes) > 1:
        detail = f"Mean error {classes[0]['mean_error']:.3g}, against {error:.3g} overall."
        yield Finding(where, _names(classes[:1]), detail)
    elif data["worst"]:
        point = data["worst"][0]
        detail = f"That point of {point['source']} lies {point['error']:.3g} from the manifold."
        yield Finding(where, point["id"] or f"Row {point['row']}", detail)


def phase_findings(data: Row) -> Iterator[Finding]:
    for diagram in data["diagrams"]:
        question = f"When is a random {diagram['activation']} network chaotic?"
        chaotic = [cell for cell in diagram["cells"] if cell["chaotic"]]
        detail = f"{len(chaotic):,} of {_many(len(diagram['cells']), 'cell')} are chaotic."
        if diagram["critical"]:
            detail += f" Mean field puts the lower edge at variance {diagram['critical']:.3g}."
        answer = "Nowhere in this sweep"
        if chaotic:
            variances = [cell["variance"] for cell in chaotic]
            answer = (
                f"From width {min(cell['width'] for cell in chaotic)}, "
                f"within variances {min(variances):g} to {max(variances):g}"
            )
        yield Finding(question, answer, detail)


def change_finding(history: Row) -> Finding:
    question, last = "What changed since the run before?", history["runs"][-1]
    rejected = f"{_many(last['rejected'], 'input')} rejected" if last["rejected"] else ""
    if history["total"] == 1:
        detail = "The next run of this job will be compared with it."
        return Finding(question, "This is the first run", _sentences(detail, rejected))
    before = history["runs"][-2]["rejected"] or 0
    more_rejects = (last["rejected"] or 0) > before
    detail = _sentences(
        f"Changed: {', '.join(last['settings'])}" if last["settings"] else "Same settings",
        f"{_many(last['added'], 'image')} added" if last.get("added") else "",
        f"{_many(last['removed'], 'image')} removed" if last.get("removed") else "",
        f"The same images moved by {last['moved']:+.3g} in relative log growth on average"
        if last.get("moved")
        else "",
        f"{rejected}, up from {before:,}" if more_rejects else rejected,
    )
    if last["shifted"]:
        named = list({shift["label"]: shift for shift in last["shifts"]}.values())[:3]
        rest = ", …" if last["shifted"] > len(named) else ""
        answer = f"{_many(last['shifted'], 'class')} shifted: {_names(named)}{rest}"
        return Finding(question, answer, detail, "warn")
    if not last["tested"]:
        return Finding(question, "Nothing could be tested", detail)
    answer = "The results are identical" if last.get("identical") else "No class shifted"
    return Finding(
        question, answer, detail, "warn" if more_rejects or last.get("moved") else "good"
    )


def _known(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _names(rows: list[Row]) -> str:
    return ", ".join("(no label)" if row["label"] is None else row["label"] for row in rows)


def _many(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def _sentences(*parts: str) -> str:
    return " ".join(part.removesuffix(".") + "." for part in parts if part)
