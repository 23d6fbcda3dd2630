"""Bad news, sent through Apprise to the URLs in `ORBIT_NOTIFY`.

The URLs hold secrets. They are never a job's setting, and no error or log repeats them.
"""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING

from flows.console import printable
from orbitlib.errors import InputError
from orbitlib.report.verdicts import lines, title, without_mentions
from orbitlib.verdict.verdict import Level, Verdict

if TYPE_CHECKING:
    from apprise import Apprise

_SECONDS = 10
_log = logging.getLogger("orbitlib")


def recipients() -> Apprise | None:
    """Raises `InputError` for a URL that Apprise does not take. Nothing is sent."""
    if not (urls := os.environ.get("ORBIT_NOTIFY", "").strip()):
        return None
    for name in ("apprise", "urllib3"):  # their records quote the URLs
        logging.getLogger(name).propagate = False
    from apprise import Apprise, OverflowMode

    services = Apprise()
    if not services.add(urls):
        raise InputError(
            "ORBIT_NOTIFY holds a URL that Apprise does not take, which is not shown since it may "
            'be secret. `apprise --dry-run -vv "$ORBIT_NOTIFY"` says what is wrong with it.'
        )
    for service in services:  # some refuse a message that is too long, whose worst news is first
        if service.overflow_mode == OverflowMode.UPSTREAM:
            service.overflow_mode = OverflowMode.TRUNCATE
    return services


def send(services: Apprise | None, verdict: Verdict, store: str) -> bool:
    """Whether bad news reached every service. One that does not answer costs a warning."""
    if not services:
        return False
    body = "\n".join(map(printable, [*lines(verdict.findings), f"Store: {store}"]))
    kind = "warning" if verdict.level is Level.REGRESSED else "failure"
    sent = services.notify(without_mentions(body), title(verdict), kind, "text", timeout=_SECONDS)
    if not sent:
        _log.warning("The verdict did not reach every URL in ORBIT_NOTIFY.")
    return bool(sent)
