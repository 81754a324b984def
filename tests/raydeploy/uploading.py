"""A client whose request body arrives slowly."""

import http.client
import json
import socket


class Upload:
    """A completion request whose body is padded in front with `padding` spaces, and is sent on demand."""

    def __init__(self, port, body, padding=1000):
        self._body = json.dumps(body).encode()
        self._padding = padding
        self._socket = socket.create_connection(("127.0.0.1", port), timeout=120)
        length = padding + len(self._body)
        self._socket.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % length)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._socket.close()

    def send_padding(self, count=1):
        self._padding -= count
        self._socket.sendall(b" " * count)

    def finish(self):
        self._socket.sendall(b" " * self._padding + self._body)
        return self.response()

    def response(self):
        """Its status and its body."""
        response = http.client.HTTPResponse(self._socket)
        response.begin()
        return response.status, json.loads(response.read())
