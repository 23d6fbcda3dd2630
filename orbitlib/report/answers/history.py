"""The answer to what changed in the night."""

from __future__ import annotations

from datetime import datetime

from orbitlib.report.answers import Answer, listed
from orbitlib.verdict.history import TRACKING, Change, History
from orbitlib.verdict.phrases import NAMED, few, many, name, names, sentences
from orbitlib.verdict.verdict import Level, Verdict

_QUESTION = "What changed since the run before?"
_HEADLINES: dict[Change, str] = {
    "moved": "The same images gave other results",
    "incomparable": "The run before cannot be compared",
    "rejects": "The rejected inputs changed",
    "same": "Nothing: the input is the same",
    "steady": "No class shifted",
    "untested": "Nothing could be tested",
}


def change_answer(history: History, unchanged: datetime | None, verdict: Verdict) -> Answer:
    """`unchanged` is when the job last ran without publishing, if that was after its latest run."""
    run, step = history.runs[-1], history.steps[-1]
    rejected = f"{many(run.rejected, 'input')} rejected" if run.rejected else ""
    if unchanged:
        detail = (
            f"On {unchanged:%Y-%m-%d %H:%M} UTC the job found the same input and "
            f"settings, so its run of {run.finished:%Y-%m-%d %H:%M} stands."
        )
        return Answer(
            _QUESTION, _HEADLINES["same"], detail, "plain" if verdict.level.is_bad else "good"
        )
    noun, measure = TRACKING[run.kind].noun, TRACKING[run.kind].measure
    if len(history.runs) == 1:
        answer, detail = _only_run(history, noun)
        for loss in (each for each in verdict.findings if each.topic == "loss"):
            return Answer(_QUESTION, loss.headline, sentences(loss.detail, rejected), "warn")
        return Answer(_QUESTION, answer, sentences(detail, rejected))

    before, change, rejects = history.runs[-2], history.change, history.rejects
    newly = few([f"{each['source']} ({each['reason']})" for each in rejects.listed], rejects.new)
    parts = [
        *_classes(history, noun, measure),
        *_files(history),
        newly and f"Newly rejected: {newly}",
        rejects.gone and f"No longer rejected: {many(rejects.gone, 'input')}",
        step.settings and f"Changed: {', '.join(step.settings)}",
        step.moved and f"The same images moved by {step.moved:+.3g} in {measure}",
        f"The run before finished on {before.finished:%Y-%m-%d %H:%M} UTC",
    ]
    answer = _HEADLINES.get(change) or _headline(history, "image" if noun == "image" else "file")
    if change == "untested" and step.settings:
        answer = "The settings changed"
    for worst in (each for each in verdict.findings if each.level is Level.REGRESSED):
        has_news = change not in ("same", "steady", "untested")
        return Answer(_QUESTION, worst.headline, listed([has_news and answer, *parts]), "bad")
    if rejects.new or change in ("classes", "moved"):
        return Answer(_QUESTION, answer, listed(parts), "warn")
    is_good = change in ("same", "steady") and not verdict.level.is_bad
    return Answer(_QUESTION, answer, listed(parts), "good" if is_good else "plain")


def _only_run(history: History, noun: str) -> tuple[str, str]:
    (run,) = history.runs
    if run.keep == 1:
        is_same = noun == "image" and run.rows and run.reused == run.rows
        answer = "No image is new or altered" if is_same else "No earlier run is kept"
        return answer, "--keep 1 leaves no earlier run to compare with"
    return "This is the job's only run", (
        "The next run of this job will be compared with it"
        if noun == "image"
        else "A fit makes another only when its input or settings change"
    )


def _headline(history: History, noun: str) -> str:
    """For the changes that name classes."""
    if history.change == "classes":
        news = {"vanished": history.vanished, "shifted": history.steps[-1].shifted}
        return "; ".join(
            f"{many(len(labels), 'class')} {verb}: {few([name(label) for label in labels])}"
            for verb, labels in news.items()
            if labels
        )
    where = f" in {names(history.classes)}" if history.classes else ""
    if history.files and history.files.counts:
        (change, count), *others = history.files.counts.items()
        rest = "".join(f", {number:,} {other}" for other, number in others)
        return f"{many(count, noun)} {change}{rest}{where}"
    return f"The number of points changed{where}"


def _classes(history: History, noun: str, measure: str) -> list[str]:
    def mean(value: float | None) -> str:
        return "none" if value is None else f"{value:.4g}"

    return [
        f"{name(each.label)}: {each.count_before:,} → {many(each.count_after, noun)}, "
        f"mean {'' if index else measure + ' '}{mean(each.mean_before)} → {mean(each.mean_after)}"
        for index, each in enumerate(history.classes[:NAMED])
    ]


def _files(history: History) -> list[str]:
    if not (found := history.files):
        return []
    return [
        f"{change.capitalize()}: {few([f.path for f in found.files if f.change == change], count)}"
        for change, count in (found.counts or {}).items()
    ]
