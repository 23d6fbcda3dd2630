"""Which Prefect server there is, and one on loopback for a schedule that was given none."""

from __future__ import annotations

import contextlib
import contextvars
import fcntl
import os
import socket
import threading
import time
import urllib.request
from collections.abc import Iterator
from typing import Any

import prefect.settings

from orbitlib.errors import OrbitError


def has_server() -> bool:
    """Whether one is configured. If so, it must answer."""
    _bypass_proxy_for_loopback()
    if not prefect.settings.get_current_settings().api.url:
        return False
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise OrbitError(
                f"Prefect does not answer at PREFECT_API_URL ({type(error).__name__}). Start that "
                "server, or unset PREFECT_API_URL to run without one."
            )
    return True


def _bypass_proxy_for_loopback() -> None:
    """Prefect's clients would ask `http_proxy` for a server on this machine, which it cannot reach.
    The runs that a schedule starts inherit the variable."""
    proxies = urllib.request.getproxies()
    exempt = proxies.pop("no", "")
    if proxies and exempt != "*":
        os.environ["no_proxy"] = f"127.0.0.1,localhost,{exempt}".rstrip(",")


@contextlib.contextmanager
def local_server(port: int) -> Iterator[str]:
    """Serve Prefect on loopback, make it the current API, and give its address.

    The server is a thread. A child process would import Prefect a second time, and would outlive
    a scheduler that was killed.
    """
    import uvicorn
    from prefect.server.api.server import create_app

    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError:
        raise OrbitError(
            f"Port {port} is in use. Choose another with --port, or set PREFECT_API_URL to the "
            "Prefect server that is there."
        ) from None
    address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    settings: dict[Any, Any] = {
        prefect.settings.PREFECT_API_URL: f"{address}/api",
        prefect.settings.PREFECT_UI_API_URL: f"{address}/api",
        prefect.settings.PREFECT_UI_ENABLED: True,
    }
    with listener, prefect.settings.temporary_settings(settings):
        home = prefect.settings.get_current_settings().home
        home.mkdir(parents=True, exist_ok=True)
        app = create_app(final=True, ignore_cache=True)
        config = uvicorn.Config(app, log_config=None, lifespan="on", timeout_graceful_shutdown=1)
        server, run = uvicorn.Server(config), contextvars.copy_context().run
        thread = threading.Thread(target=run, args=(server.run, [listener]), daemon=True)
        # Two servers that create the same SQLite database at once would break it.
        with (home / "orbit-start.lock").open("w") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            thread.start()
            while thread.is_alive() and not server.started:
                time.sleep(0.02)
        if not server.started:
            raise OrbitError(
                f"Prefect's server did not start on the database in {home}. Set PREFECT_HOME "
                "to a new folder, or PREFECT_API_URL to a server."
            )
        try:
            yield address
        finally:
            _send_pending()
            server.should_exit = True
            thread.join(10)


def _send_pending() -> None:
    """Logs and task states travel in the background, and must arrive before the server stops."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=10)
    EventsWorker.drain_all(timeout=10)
