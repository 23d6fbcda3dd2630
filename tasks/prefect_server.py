"""A Prefect server for runs that were given none."""

from __future__ import annotations

import contextlib
import contextvars
import fcntl
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import prefect.settings

from orbitlib.errors import OrbitError


def configured_api() -> str | None:
    return prefect.settings.get_current_settings().api.url


def require_reachable() -> None:
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        if error := client.api_healthcheck():
            raise OrbitError(
                f"Prefect does not answer at PREFECT_API_URL ({type(error).__name__}). Start that "
                "server, or unset PREFECT_API_URL to run without one."
            )


@contextlib.contextmanager
def prefect_api(meanwhile: Callable[[], object] = lambda: None) -> Iterator[None]:
    """The configured server, or else Prefect's ephemeral one. `meanwhile` runs while it starts."""
    if configured_api():
        require_reachable()
        meanwhile()
        yield
        return
    with local_server(ephemeral=True, meanwhile=meanwhile):
        yield


@contextlib.contextmanager
def local_server(
    ephemeral: bool, port: int = 0, meanwhile: Callable[[], object] = lambda: None
) -> Iterator[str]:
    """Serve Prefect on loopback, make it the current API, and give its address.

    The server is a thread. A child process would import Prefect a second time, and would outlive
    a driver that was killed.
    """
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
        prefect.settings.PREFECT_UI_ENABLED: not ephemeral,
    }
    server = _Server(listener, ephemeral)
    with listener, prefect.settings.temporary_settings(settings):
        thread = threading.Thread(
            target=contextvars.copy_context().run, args=(server.run,), daemon=True
        )
        home = prefect.settings.get_current_settings().home
        home.mkdir(parents=True, exist_ok=True)
        try:
            # Two servers that create the same SQLite database at once would break it.
            with (home / "orbit-start.lock").open("w") as turn:
                fcntl.flock(turn, fcntl.LOCK_EX)
                thread.start()
                meanwhile()
                while thread.is_alive() and not server.started:
                    time.sleep(0.02)
            if not server.started:
                raise OrbitError(
                    f"Prefect's server did not start on the database in {home}. Set PREFECT_HOME "
                    "to a new folder, or PREFECT_API_URL to a server."
                )
            yield address
        finally:
            if server.started:
                _send_pending()
                server.stop()
                thread.join(10)


class _Server:
    def __init__(self, listener: socket.socket, ephemeral: bool) -> None:
        self._listener, self._ephemeral = listener, ephemeral
        self._uvicorn: Any = None

    @property
    def started(self) -> bool:
        return bool(self._uvicorn and self._uvicorn.started)

    def run(self) -> None:
        import uvicorn
        from prefect.server.api.server import create_app

        app = create_app(ephemeral=self._ephemeral, final=True, ignore_cache=True)
        config = uvicorn.Config(app, log_config=None, lifespan="on", timeout_graceful_shutdown=1)
        self._uvicorn = uvicorn.Server(config)
        self._uvicorn.run([self._listener])

    def stop(self) -> None:
        self._uvicorn.should_exit = True


def _send_pending() -> None:
    """Logs and task states travel in the background, and must arrive before the server stops."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=10)
    EventsWorker.drain_all(timeout=10)
