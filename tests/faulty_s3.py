"""moto's S3 in this process, or a real server, behind doors that can spoil any request."""

import contextlib
import http.client
import io
import logging
import socket
import threading
import uuid

from moto.moto_server.werkzeug_app import create_backend_app
from pyarrow import fs
from werkzeug.exceptions import ClientDisconnected
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

ERRORS = {
    "503": (503, "SlowDown"),
    "500": (500, "InternalError"),
    "403": (403, "AccessDenied"),
    # No client retries this one, so it stands for an outage that outlasts the retries.
    "400": (400, "InvalidRequest"),
}


class FaultyS3:
    """All doors lead to one bucket. `spoil(request)` gives None, a key of `ERRORS`, or:

    - "cut": the connection breaks before the request has any effect;
    - "unanswered": it has its effect, and the connection breaks in the middle of the reply.
    """

    def __init__(self, server=None):
        """`server` is the host and port of a real S3, in place of moto."""
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto, self._bucket = create_backend_app("s3"), f"lab-{uuid.uuid4().hex[:8]}"
        # S3 takes each request whole, and moto's threads would interleave.
        self._turn = threading.Lock()
        self._server = server
        if server:
            options = {"scheme": "http", "region": "us-east-1", "allow_bucket_creation": True}
            fs.S3FileSystem(endpoint_override=server, **options).create_dir(self._bucket)
        else:
            self._moto.test_client().put(f"/{self._bucket}")

    @contextlib.contextmanager
    def door(self, spoil=lambda request: None):
        """Gives a function from a path in the bucket to its URI through this door."""

        def answer(environ, start_response):
            return self._answer(environ, spoil)(environ, start_response)

        server = make_server("127.0.0.1", 0, answer, threaded=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        options = f"endpoint_override=127.0.0.1:{server.port}&scheme=http&region=us-east-1"
        try:
            yield lambda path: f"s3://{self._bucket}/{path}?{options}"
        finally:
            server.shutdown()

    def _answer(self, environ, spoil):
        request = Request(environ)
        try:
            body = request.get_data()
        except (ClientDisconnected, OSError):  # moto would store what a killed client had sent
            return _hung_up(environ)
        if (fault := spoil(request)) == "cut":
            return _hung_up(environ)
        if fault in ERRORS:
            status, code = ERRORS[fault]
            text = f"<Error><Code>{code}</Code><Message>Spoilt on purpose</Message></Error>"
            return Response(text, status, content_type="application/xml")
        reply = self._from_server(request, body) if self._server else self._from_moto(environ, body)
        if fault != "unanswered":
            return reply
        content = reply.get_data()
        head = f"HTTP/1.1 {reply.status}\r\nContent-Length: {len(content)}\r\n\r\n".encode()
        return _hung_up(environ, head + content[: len(content) // 2] if content else b"")

    def _from_moto(self, environ, body):
        whole = environ | {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
        with self._turn:
            return Response.from_app(self._moto, whole, buffered=True)

    def _from_server(self, request, body):
        """The headers go as they came, since they are signed."""
        is_chunked = "Transfer-Encoding" in request.headers
        with contextlib.closing(http.client.HTTPConnection(self._server)) as connection:
            target, headers = request.environ["RAW_URI"], dict(request.headers)
            connection.request(request.method, target, body, headers, encode_chunked=is_chunked)
            answer = connection.getresponse()
            own = ("Transfer-Encoding", "Connection", "Date", "Server")
            kept = [header for header in answer.getheaders() if header[0] not in own]
            return Response([answer.read()], answer.status, kept)


def _hung_up(environ, last_words=b""):
    with contextlib.suppress(OSError):
        environ["werkzeug.socket"].sendall(last_words)
        environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
    return Response()
