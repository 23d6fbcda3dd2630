"""The answer to what changed in the night."""

from __future__ import annotations

from orbitlib.report.findings.words import NAMED, Finding, Tone, few, many, name, names, sentences
from orbitlib.report.tables import Row

_QUESTION = "What changed since the run before?"


def change_finding(history: Row) -> Finding:
    last = history["runs"][-1]
    rejected = f"{many(last['rejected'], 'input')} rejected" if last["rejected"] else ""
    if history["unchanged"]:
        detail = (
            f"On {history['unchanged']:%Y-%m-%d %H:%M} UTC the job found the same input and "
            f"settings, so its run of {last['finished']:%Y-%m-%d %H:%M} stands"
        )
        return Finding(_QUESTION, "Nothing: the input is the same", sentences(detail), "good")
    if history["total"] == 1:
        return _alone(history, rejected)

    before, changes = history["runs"][-2], history["changes"]
    more_rejects = (last["rejected"] or 0) > (before["rejected"] or 0)
    detail = sentences(
        *(_classes(changes, history) if changes else ()),
        *(_files(changes) if changes else ()),
        f"Changed: {', '.join(last['settings'])}" if last["settings"] else "Same settings",
        last.get("moved")
        and f"The same images moved by {last['moved']:+.3g} in {history['measure']}",
        f"{rejected}, up from {before['rejected'] or 0:,}" if more_rejects else rejected,
        f"The run before finished on {before['finished']:%Y-%m-%d %H:%M} UTC",
    )
    noun = "image" if history["noun"] == "image" else "file"
    answer, tone = _headline(last, before, changes, noun)
    return Finding(_QUESTION, answer, detail, "warn" if more_rejects else tone)


def _alone(history: Row, rejected: str) -> Finding:
    last = history["runs"][-1]
    if history["keep"] == 1:
        kept = "--keep 1 leaves no earlier run to compare with"
        is_same = history["noun"] == "image" and last["rows"] and last["reused"] == last["rows"]
        answer = "No image is new or altered" if is_same else "No earlier run is kept"
        return Finding(_QUESTION, answer, sentences(kept, rejected))
    detail = (
        "The next run of this job will be compared with it"
        if history["noun"] == "image"
        else "A fit makes another only when its input or settings change"
    )
    return Finding(_QUESTION, "This is the job's only run", sentences(detail, rejected))


def _headline(last: Row, before: Row, changes: Row | None, noun: str) -> tuple[str, Tone]:
    classes = changes["classes"] if changes else []
    alarms = []
    if changes and (count := changes["states"]["vanished"]):
        alarms.append(f"{many(count, 'class')} vanished: {names(classes[:count], count)}")
    if last["shifted"]:
        shifted = list({shift["label"]: shift for shift in last["shifts"]}.values())
        alarms.append(
            f"{many(last['shifted'], 'class')} shifted: {names(shifted, last['shifted'])}"
        )
    if alarms:
        return "; ".join(alarms), "warn"
    if last.get("moved"):
        return "The same images gave other results", "warn"
    if not changes:
        return "The run before cannot be compared", "plain"
    where = f" in {names(classes, sum(changes['states'].values()))}" * bool(classes)
    if changes["counts"]:
        (change, count), *others = changes["counts"].items()
        rest = "".join(f", {number:,} {other}" for other, number in others)
        return f"{many(count, noun)} {change}{rest}{where}", "plain"
    if classes:
        return f"The number of points changed{where}", "plain"
    if (last["rejected"] or 0) != (before["rejected"] or 0):
        return "The rejected inputs changed", "plain"
    if changes["counts"] is not None and not last["settings"]:
        return "Nothing: the input is the same", "good"
    return ("No class shifted", "good") if last["tested"] else ("Nothing could be tested", "plain")


def _classes(changes: Row, history: Row) -> list[str]:
    def mean(value: float | None) -> str:
        return "none" if value is None else f"{value:.4g}"

    return [
        f"{name(row)}: {row['count_before']:,} → {many(row['count_after'], history['noun'])}, "
        f"mean {'' if index else history['measure'] + ' '}"
        f"{mean(row['mean_before'])} → {mean(row['mean_after'])}"
        for index, row in enumerate(changes["classes"][:NAMED])
    ]


def _files(changes: Row) -> list[str]:
    return [
        f"{change.capitalize()}: "
        + few([file["path"] for file in changes["files"] if file["change"] == change], count)
        for change, count in (changes["counts"] or {}).items()
    ]
