"""What a kind of job must offer, and the settings that all kinds share."""

from __future__ import annotations

import contextlib
import os
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, model_validator

from orbitlib.errors import InputError, OrbitError
from orbitlib.files.locations import Location
from orbitlib.settings import Effect, fingerprint, setting
from orbitlib.store.layout import Run, Store
from orbitlib.store.missing import AREA, InputCount, MissingInputs, recounted
from orbitlib.store.publishing import Draft
from orbitlib.verdict.phrases import many
from tasks.cluster.workload import Compute, Device
from tasks.settings import Count, Declared, Fraction, JobName, Place, Positive


def operational(about: str, default: Any = None, **limits: Any) -> Any:
    return setting(Effect.OPERATIONAL, about, default, **limits)


def _named_queries(given: Any) -> Any:
    """Flags give each as `NAME=SQL`."""
    if not isinstance(given, list):
        return given
    if not all(isinstance(word, str) and re.match(r"[\w-]+=", word) for word in given):
        raise ValueError("give each as NAME=SQL")
    return dict(word.split("=", 1) for word in given)


class Job(Declared):
    """A kind of job is a subclass, whose docstring is its command's help.

    `summary` is the table that is printed after a run.
    """

    summary: ClassVar[str]

    kind: str
    out: Place = operational("the store: a folder or a URI", ...)
    job: JobName | None = operational("the job's name (default: made from the input and the model)")
    jobs_file: str | None = operational("the jobs file that it comes from, which sets this itself")
    seed: int = setting(Effect.NUMBERS, "seeds every random choice", 0, ge=0, lt=2**63)
    device: Device = operational("auto takes GPUs for images, if Ray has or can get any", "auto")
    workers: Count | None = operational("the most workers at once (default: one per GPU or CPU)")
    ray_address: str | None = operational("a Ray cluster (default: RAY_ADDRESS, or a private Ray)")
    node_wait: Positive | None = operational("seconds to wait for a node to join (default: 1200)")
    shard_timeout: Positive = operational("idle seconds that end a worker", 600.0, le=1e6)
    deadline: Positive | None = operational(
        "seconds from the start at which the run is stopped", le=1e9
    )
    recompute: bool = operational("compute everything again", False)
    keep: Count | None = operational("keep only this many of the job's runs")
    grace: float = operational("seconds for which a pruned run's files stay", 3600.0, ge=0, le=1e9)
    report: Place | None = operational("write the store's HTML report to this file afterwards")
    dry_run: bool = operational("say what was found and what would be done", False)
    checks: Annotated[dict[str, str], BeforeValidator(_named_queries)] | None = operational(
        "queries of the job's tables that must return no rows, each as NAME=SQL"
    )

    @model_validator(mode="after")
    def _checks_can_run(self) -> Self:
        for name, sql in (self.checks or {}).items():
            from orbitlib.store.checks import validate_check

            try:
                validate_check(name, sql, self.kind, self.unfilled())
            except InputError as error:
                raise ValueError(f"`checks`: {error}") from None
        return self

    def unfilled(self) -> dict[str, Sequence[str]]:
        """The columns that stay null, by the setting that would fill them."""
        return {}

    @abstractmethod
    def _default_name(self) -> tuple[list[str], object]:
        """Words for people, and what else tells this job from others."""

    @classmethod
    def inherited(cls, shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        """Those of a jobs file's `shared` keys that apply to a job with its `own`."""
        return {key: shared[key] for key in shared if key in cls.model_fields and key not in own}

    @property
    def depends_on(self) -> str | None:
        """The job whose features this one takes."""
        return None

    @property
    def name(self) -> str:
        if self.job:
            return self.job
        words, identity = self._default_name()
        plain = unicodedata.normalize("NFKD", "-".join(words)).encode("ascii", "ignore").decode()
        stem = re.sub(r"[^a-z0-9]+", "-", plain.lower()).strip("-")[:70]
        return f"{stem if stem[:1].isalpha() else f'job-{stem}'}-{fingerprint(identity)[:6]}"

    @property
    def store(self) -> Store:
        return Store(Location.of(self.out))

    @property
    def compute(self) -> Compute:
        address = self.ray_address or os.environ.get("RAY_ADDRESS") or "local"
        return Compute(address, self.device, self.workers, self.shard_timeout, self.node_wait)


class GuardedJob(Job):
    """A job that fails, and publishes nothing, if too many inputs are unusable or gone."""

    max_rejected: Fraction = operational("fail if more than this share of inputs is rejected", 0.5)
    max_vanished: Fraction = operational("fail if more than this share has gone within a week", 0.4)
    accept_loss: bool = operational("take tonight's inputs as whole, whatever has vanished", False)

    def check_rejected(self, rejected: int, inputs: int, example: str) -> None:
        if rejected > self.max_rejected * inputs:
            raise OrbitError(
                f"{rejected:,} of {inputs:,} inputs were rejected (such as {example}), which is "
                f"over {self.max_rejected:.0%}, so nothing was published. Repair them, or raise "
                "--max-rejected."
            )

    def check_vanished(
        self, draft: Draft, counts: Mapping[str, InputCount]
    ) -> tuple[MissingInputs, ...]:
        """Hold tonight's counts, by unit, against the last run and the past week's fuller ones, and
        return what is missing.

        What an earlier run was allowed to lack, by a higher limit, fails no later one.
        """
        last_id, limit = draft.earlier[-1].run_id, self.max_vanished
        allowed = {(each.unit, each.run_id) for each in draft.missing if each.share > limit}
        missing = recounted(draft.missing, last_id, counts, draft.lock.now())
        if self.accept_loss:  # the run still tells of them, but hands none on
            return tuple(replace(each, accepted=True, keeps_run=False) for each in missing)
        for each in missing:
            vanished = max(each.gone, each.had - each.has - counts[each.unit].rejected)
            if vanished > limit * each.had and (each.unit, each.run_id) not in allowed:
                run = "the last run" if each.run_id == last_id else f"run {each.run_id}"
                words = f"{vanished:,} of the {many(each.had, each.unit)} of {run} have"
                if each.unit == AREA:
                    words = f"{each.share:.0%} of the area that {run} covered has"
                raise OrbitError(
                    f"{words} vanished, which is over {limit:.0%}, so nothing was published. "
                    "Check that the storage is mounted, or run once with --accept-loss."
                )
        return missing


class Inputs(ABC):
    """A job's inputs, once they have been looked at and found usable."""

    @abstractmethod
    def __init__(self, job: Job, earlier: Sequence[Run]) -> None:
        """Look at them, without Ray, and raise `InputError` if they cannot be used."""

    @classmethod
    def model_checked(cls, job: Any) -> contextlib.AbstractContextManager[None]:
        """Try the job's model ahead of its turn, and raise if it cannot be used. Within the block,
        its inputs may take over what was loaded."""
        return contextlib.nullcontext()

    @abstractmethod
    def describe(self) -> list[str]:
        """For a dry run: what was found, and what would be done."""

    @abstractmethod
    def is_unchanged_since(self, run: Run) -> bool:
        """Whether that run had these inputs and settings, and left nothing to try again."""

    def restamped(self, run: Run) -> Run:
        """A run that they are unchanged since, with the places and dates that they have now."""
        return run

    def save_index(self) -> None:  # noqa: B027 (a kind need not have one)
        """Keep under `_index/` what was learnt of the files, so that they are not read again."""
