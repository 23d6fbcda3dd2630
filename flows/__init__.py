"""Prefect flows, job settings, and the `orbit` command."""

import orbitlib  # noqa: F401 (it keeps the import paths of earlier releases working)
import tasks  # noqa: F401 (it turns telemetry off, which must precede any import of Ray or Prefect)
