"""The life of a job, Prefect's flows and schedules, and the `orbit` command."""

import tasks  # noqa: F401 (it turns telemetry off, which must precede any import of Ray or Prefect)
