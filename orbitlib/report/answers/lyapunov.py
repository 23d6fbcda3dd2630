"""Answers about a Lyapunov run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from orbitlib.report.answers import Answer, listed
from orbitlib.store.layout import Run
from orbitlib.verdict.accuracy import Accuracy
from orbitlib.verdict.phrases import many, name, names, sentences
from orbitlib.verdict.run_tables import Row
from orbitlib.verdict.sensitivity import Correlation, Sensitivity
from orbitlib.verdict.verdict import Finding


def lyapunov_answers(found: Sensitivity, data: Row, run: Run) -> Iterator[Answer]:
    if data["overall"]["count"]:
        yield _most_sensitive(found, data)
    elif run.settings.get("top_k") != 0:
        detail = f"{many(data['overall']['excluded'], 'image')} had no finite, converged exponent."
        yield Answer("What is most sensitive?", "No image has an exponent", detail, "bad")
    if found.accuracy:
        yield _accuracy(found.accuracy)
    if link := found.boundary or found.margin:
        yield _conjecture(link, data["fragile"][0] if found.boundary else None)
    if data["doubted"]:
        yield _doubted(data["doubted"][0])
    if data["training"]:
        first, *_, last = data["training"]["checkpoints"]
        yield comparison_answer(f"What did training do, from {first} to {last}?", found.training)


def comparison_answer(question: str, findings: Sequence[Finding]) -> Answer:
    """The worst finding, and below it the evidence for all."""
    if not findings:
        return Answer(question, "They share too few usable images", "")
    worst, *rest = findings
    detail = [worst.detail, *(sentences(each.headline, each.detail) for each in rest)]
    return Answer(
        question, worst.headline, listed(detail), "bad" if worst.level.is_bad else "plain"
    )


def _doubted(image: Row) -> Answer:
    detail = (
        f"The model gives its label, {name(image['label'])}, a probability of "
        f"{image['label_probability']:.2g}, and takes it for {name(image['predicted_label'])}."
    )
    return Answer("Which label is most likely wrong?", image["path"], detail)


def _most_sensitive(sensitivity: Sensitivity, data: Row) -> Answer:
    question, found = "What is most sensitive, by its exponent?", sensitivity.standouts
    top, average = data["most"][0], f"{data['overall']['mean']:.4g} over all images"
    if not found.tested:
        detail = f"Its exponent is {top['exponent']:.4g} per layer, against {average}."
        return Answer(question, top["path"], detail)
    image = f"The most sensitive image is {top['path']}, at {top['exponent']:.4g}"
    least = found.below and f"Less sensitive than the rest: {names(found.below)}"
    if found.above:
        first = found.above[0]
        mean = (
            f"The mean exponent of {name(first.label)} is {first.mean:.4g} per layer, against "
            f"{first.rest:.4g} for the rest, which is beyond chance"
        )
        return Answer(question, names(found.above), sentences(mean, least, image))
    anova, together = sensitivity.variance, ""
    if anova and anova.significant:
        together = f"Together, classes explain {anova.explained:.0%} of the variance"
    none = f"No class is singled out as more sensitive beyond chance. The mean is {average}"
    answer = "No class stands above the rest" if least else "No class stands out"
    return Answer(question, answer, sentences(none, least, together, image))


def _accuracy(accuracy: Accuracy) -> Answer:
    question, below = "How accurate is it?", accuracy.below
    answer = f"{accuracy.accuracy:.1%} right"
    overall = f"{accuracy.right:,} of {many(accuracy.count, 'image')}"
    if not below:
        alike = len(accuracy.classes) > 1 and "No class does worse than the rest beyond chance"
        return Answer(question, answer, sentences(overall, alike))
    worst = (
        f"In {name(below[0].label)} it is {below[0].mean:.1%}, against {below[0].rest:.1%} for "
        "the rest, which is beyond chance"
    )
    return Answer(question, f"{answer}; worst on {names(below)}", sentences(overall, worst), "warn")


def _conjecture(link: Correlation, nearest: Row | None) -> Answer:
    """Without an image `nearest` to a boundary, the logit margin stands in for the distance."""
    answer = "No clear link"
    if link.sign < 0:
        answer = "Yes, weakly" if link.rho > -0.3 else "Yes"
    elif link.sign > 0:
        answer = "No, they lie farther" if nearest else "No, they have wider margins"
    detail = (
        f"The rank correlation of exponent and {'boundary_distance' if nearest else 'logit margin'}"
        f" is {link.rho:+.2f} (95% interval {link.ci_low:+.2f} to {link.ci_high:+.2f})"
    )
    more = "--boundary measures the distance itself"
    if nearest:
        more = f"The most fragile image is {nearest['path']}, at {nearest['boundary_distance']:.3g}"
    return Answer("Do sensitive images lie near other classes?", answer, sentences(detail, more))
