"""The kinds of job. Each is a command of `orbit`, a `kind` in a jobs file, and a Prefect flow.

A kind has three parts, each of which knows only those before it: settings, inputs and stages. The
last two are imported when a night first needs them. So reading a store waits for no reader of
images or clouds, and an unchanged night for neither torch nor Ray.
"""

from collections.abc import Callable
from pkgutil import resolve_name

from tasks.ensemble import EnsembleJob
from tasks.fit.settings import FitJob
from tasks.job import Inputs, Job
from tasks.lyapunov.settings import LyapunovJob
from tasks.runs import ActiveRun, RunRecord

KINDS: dict[str, type[Job]] = {"lyapunov": LyapunovJob, "fit": FitJob, "ensemble": EnsembleJob}
_INPUTS_AND_STAGES = {
    "lyapunov": ("tasks.lyapunov.inputs:ImageInputs", "tasks.lyapunov.stages:measure_images"),
    "fit": ("tasks.fit.inputs:CloudInputs", "tasks.fit.stages:fit_cloud"),
    "ensemble": ("tasks.ensemble:Sweep", "tasks.ensemble:sweep_grid"),
}


def inputs_of(job: Job) -> type[Inputs]:
    return resolve_name(_INPUTS_AND_STAGES[job.kind][0])


def stages_of(job: Job) -> Callable[[ActiveRun, Inputs], RunRecord]:
    """The function that computes, and writes the run's tables."""
    return resolve_name(_INPUTS_AND_STAGES[job.kind][1])
