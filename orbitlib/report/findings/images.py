"""Answers about a Lyapunov run."""

from __future__ import annotations

from collections.abc import Iterator

from orbitlib.report.findings.words import Finding, many, name, names, sentences
from orbitlib.report.tables import Row
from orbitlib.store.comparison import MEASURE


def sensitivity_findings(data: Row) -> Iterator[Finding]:
    if data["overall"]["count"]:
        yield _most_sensitive(data)
        if data["accuracy"]:
            yield _accuracy(data["accuracy"])
        if data["boundary"] or data["margin"]:
            yield _conjecture(data)
    else:
        detail = f"{many(data['overall']['excluded'], 'image')} had no finite, converged exponent."
        yield Finding("What is most sensitive?", "No image has an exponent", detail, "bad")
    if data["training"]:
        yield _training(data["training"])


def _most_sensitive(data: Row) -> Finding:
    question, overall, found = "What is most sensitive?", data["overall"], data["standouts"]
    top, average = data["most"][0], f"{overall['mean']:.4g} over all images"
    if not found["tested"]:
        detail = f"Its exponent is {top['exponent']:.4g} per layer, against {average}."
        return Finding(question, top["path"], detail)
    image = f"The most sensitive image is {top['path']}, at {top['exponent']:.4g}"
    least = found["below"] and f"Less sensitive than the rest: {names(found['below'])}"
    if found["above"]:
        first = found["above"][0]
        mean = (
            f"The mean exponent of {name(first)} is {first['mean']:.4g} per layer, against "
            f"{first['rest']:.4g} for the rest, which is beyond chance"
        )
        return Finding(question, names(found["above"]), sentences(mean, least, image))
    variance = data["variance"]
    together = (
        variance
        and variance["p_value"] < 0.01
        and f"Together, classes explain {variance['explained']:.0%} of the variance"
    )
    none = f"No class is singled out as more sensitive beyond chance. The mean is {average}"
    answer = "No class stands above the rest" if least else "No class stands out"
    return Finding(question, answer, sentences(none, least, together, image))


def _accuracy(accuracy: Row) -> Finding:
    answer, below = f"{accuracy['accuracy']:.1%} right", accuracy["below"]
    overall = f"{accuracy['right']:,} of {many(accuracy['count'], 'image')}"
    if not below:
        alike = "No class does worse than the rest beyond chance" * (accuracy["judged"] > 1)
        return Finding("How accurate is it?", answer, sentences(overall, alike))
    worst = (
        f"In {name(below[0])} it is {below[0]['mean']:.1%}, against {below[0]['rest']:.1%} for "
        "the rest, which is beyond chance"
    )
    answer += f"; worst on {names(below)}"
    return Finding("How accurate is it?", answer, sentences(overall, worst), "warn")


def _conjecture(data: Row) -> Finding:
    """A margin is in logits, so it is only a stand-in for the distance in the image."""
    link = data["boundary"] or data["margin"]
    answer = "No clear link"
    if link["ci_high"] < 0:
        answer = "Yes, weakly" if link["rho"] > -0.3 else "Yes"
    elif link["ci_low"] > 0:
        answer = "No, they lie farther" if data["boundary"] else "No, they have wider margins"
    detail = (
        f"The rank correlation of exponent and "
        f"{'boundary_distance' if data['boundary'] else 'logit margin'} is {link['rho']:+.2f} "
        f"(95% interval {link['ci_low']:+.2f} to {link['ci_high']:+.2f})"
    )
    if data["boundary"]:
        nearest = data["fragile"][0]
        more = f"The most fragile image is {nearest['path']}, at {nearest['boundary_distance']:.3g}"
    else:
        more = "--boundary measures the distance itself"
    return Finding("Do sensitive images lie near other classes?", answer, sentences(detail, more))


def _training(training: Row) -> Finding:
    found, (first, *_, last) = training["difference"], training["checkpoints"]
    parts = [f"From {first} to {last}"]
    answer = "The checkpoints share too few usable images"
    if found:
        answer = "Sensitivity did not clearly change"
        if found["shifted"]:
            answer = f"It became {'more' if found['difference'] > 0 else 'less'} sensitive"
        parts[0] += f", {MEASURE} moved by {_interval(found)}"
    for key, words, form in (
        ("accuracy", "Accuracy", ".1%"),
        ("boundary", "The median boundary_distance", ".3g"),
    ):
        values = (training["curves"][key] or {}).get("overall", [None])
        if None not in (values[0], values[-1]):
            parts.append(f"{words} went from {values[0]:{form}} to {values[-1]:{form}}")
    return Finding("What did training do?", answer, sentences(*parts))


def rival_finding(rival: str, found: Row) -> Finding:
    answer = "No clear difference"
    if found["shifted"]:
        answer = "Yes, more sensitive" if found["difference"] > 0 else "No, less sensitive"
    detail = (
        f"On {many(found['pairs'], 'shared image')}, {MEASURE} differs by {_interval(found)}. "
        "Exponents do not compare between models."
    )
    return Finding(f"Is it more sensitive than {rival}?", answer, detail)


def _interval(found: Row) -> str:
    return "{difference:+.3g} (95% interval {ci_low:+.3g} to {ci_high:+.3g})".format(**found)
