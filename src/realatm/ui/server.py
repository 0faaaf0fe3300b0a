"""The HTTP server of ``realatm ui``. It listens on loopback only, and deletes its temporary files at shutdown."""

import logging
import mimetypes
import os
import secrets
import socket
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from flask import Flask, Response, abort, g, request
from werkzeug.exceptions import HTTPException
from werkzeug.serving import BaseWSGIServer, make_server

from realatm.errors import InputError
from realatm.media.sources import Source
from realatm.ui.jobs import JobCancelled, format_error
from realatm.ui.options import JobOptions
from realatm.ui.routes import JsonObject, blueprint
from realatm.ui.workspace import Workspace

LOOPBACK_ADDRESS = "127.0.0.1"
SECURITY_HEADERS = {
    # Makes the browser block requests to other origins, scripts injected through file names, and framing.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # keeps the user's frames out of the browser cache
}


def _reject_cross_origin_request() -> None:
    """Respond with 403 if ``Origin`` or ``Sec-Fetch-Site`` shows that another origin initiated the request.

    ``Sec-Fetch-Site: none`` is allowed, since it means direct navigation, such as a typed URL.
    """
    server_origin = f"http://{request.host}"
    fetch_site = request.headers.get("Sec-Fetch-Site", "none")
    if request.headers.get("Origin", server_origin) != server_origin or fetch_site not in ("same-origin", "none"):
        abort(
            403,
            f"cross-origin requests are rejected (Origin: {request.origin}, Sec-Fetch-Site: {fetch_site}); "
            "paste the URL into the browser's address bar",
        )


def _add_security_headers(response: Response) -> Response:
    response.headers.update(SECURITY_HEADERS)
    return response


def _make_error_response(error: Exception) -> tuple[JsonObject, int]:
    """Return the JSON body ``{"error": message}`` and the HTTP status code for an ``error`` raised by a request."""
    if isinstance(error, HTTPException):
        return {"error": error.description}, error.code or 500
    if isinstance(error, JobCancelled | CancelledError):
        return {"error": "this preview was replaced by a newer one, possibly in another tab"}, 409
    message = format_error(error)
    return {"error": g.workspace.strip_temporary_paths(message) if g.get("workspace") else message}, 422


def _create_app(workspaces: dict[str, Workspace], create_workspace: Callable[[], str], has_input: bool) -> Flask:
    """Return the Flask application.

    Args:
        workspaces: The workspaces by key.
        create_workspace: Adds an empty workspace to ``workspaces`` and returns its key.
        has_input: Whether the command line named an input, which only the first workspace contains.
    """
    mimetypes.add_type("text/javascript", ".js")  # Windows may map it to text/plain, which browsers do not execute
    app = Flask(__name__)
    # Restricting the Host header prevents DNS rebinding.
    app.config.update(TRUSTED_HOSTS=[LOOPBACK_ADDRESS, "localhost"], WORKSPACES=workspaces)
    app.before_request(_reject_cross_origin_request)
    app.after_request(_add_security_headers)
    app.register_error_handler(Exception, _make_error_response)
    app.register_blueprint(blueprint)

    @app.get("/")
    def get_index_page() -> Response:
        return app.send_static_file("index.html")

    @app.post("/workspaces")
    def open_workspace() -> JsonObject:
        """Create an empty workspace, and return its ``key`` and the flag ``inputIsElsewhere``.

        The flag is true if the command line named an input, which only the first workspace contains.
        """
        return {"key": create_workspace(), "inputIsElsewhere": has_input}

    return app


def _create_listening_socket(port: int) -> socket.socket:
    """Return a socket that listens on loopback at ``port``, or raise ``InputError`` if it cannot be bound."""
    try:
        return socket.create_server((LOOPBACK_ADDRESS, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise InputError(f"cannot listen on port {port}: {cause}; pass another --port, or omit it") from error


@contextmanager
def create_ui_server(
    sources: list[Source], default_options: JobOptions, port: int = 0
) -> Iterator[tuple[BaseWSGIServer, str]]:
    """Yield a server that is ready for ``serve_forever``, and the URL of the workspace that contains ``sources``.

    Other local users can connect to a loopback port too, so each workspace has a random key, which is the fragment
    of its URL. A ``port`` of 0 selects any free port. On exit, jobs are cancelled and temporary files are deleted.
    """
    logging.getLogger("werkzeug").setLevel(logging.WARNING)  # suppresses the access log
    workspaces: dict[str, Workspace] = {}
    with _create_listening_socket(port) as listener, TemporaryDirectory(prefix="realatm-ui-") as temporary_directory:
        executor = ThreadPoolExecutor(1)

        def create_workspace() -> str:
            """Add an empty workspace to ``workspaces``, and return its random key."""
            key = secrets.token_urlsafe(16)
            workspaces[key] = Workspace(Path(temporary_directory).resolve(), default_options, executor)
            return key

        key = create_workspace()
        workspaces[key].add_sources(sources)
        app = _create_app(workspaces, create_workspace, bool(sources))
        server = make_server(LOOPBACK_ADDRESS, port, app, threaded=True, fd=listener.fileno())
        try:
            yield server, f"http://{LOOPBACK_ADDRESS}:{listener.getsockname()[1]}/#{key}"
        finally:
            server.server_close()
            for workspace in list(workspaces.values()):
                workspace.cancel_pending_work()
            executor.shutdown(cancel_futures=True)
