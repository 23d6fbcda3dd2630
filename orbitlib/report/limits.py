"""How much of a job goes into the page, so that its size does not follow the store's."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    classes: int
    scatter: int
    thumbnails: int
    points: int
    fits: int
    curve_values: int

    @classmethod
    def among(cls, jobs: int) -> Limits:
        """Up to three jobs get the full limits each; more of them share three jobs' worth."""
        share = min(1.0, 3 / max(jobs, 1))
        return cls(
            classes=max(20, int(2000 * share)),
            scatter=max(100, int(2500 * share)),
            thumbnails=max(1, min(8, int(32 * share))),
            points=max(300, int(20_000 * share)),
            fits=max(1, int(8 * share)),
            curve_values=int(400_000 * min(1.0, 2 / max(jobs, 1))),
        )
