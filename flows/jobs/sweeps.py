"""A sweep over random networks, which has no inputs to look at."""

from flows.jobs.settings import EnsembleJob


def inspect(job: EnsembleJob) -> None:
    return None


def describe(job: EnsembleJob) -> list[str]:
    return [f"would sweep {len(job.cells):,} cells of {job.networks} {job.activation} networks"]
