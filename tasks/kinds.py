"""The kinds of job. Each is a command of `orbit`, a `kind` in a jobs file, and a Prefect flow."""

from tasks.ensemble.settings import EnsembleJob
from tasks.fit.settings import FitJob
from tasks.job import Job
from tasks.lyapunov.settings import LyapunovJob

KINDS: dict[str, type[Job]] = {
    "lyapunov": LyapunovJob,
    "fit": FitJob,
    "ensemble": EnsembleJob,
}
