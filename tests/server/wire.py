"""HTTP by hand, for what a well-behaved client never does."""

import http.client
import json
import socket

from tests.servers import KEY

CHAT, TRANSCRIPTIONS = "/v1/chat/completions", "/v1/audio/transcriptions"
FORM = "multipart/form-data; boundary=b"
FILE_PART = b'--b\r\ncontent-disposition: form-data; name="file"; filename="a.wav"\r\n\r\n'


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


def begin(server, path, length, body=b"", *, key=KEY, extra=""):
    """A POST that has sent its head and `body`. Without a length it is chunked."""
    size = "transfer-encoding: chunked" if length is None else f"content-length: {length}"
    kind = "application/json" if path == CHAT else FORM
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {key}\r\n"
    connection = connect(server)
    connection.sendall(f"{head}content-type: {kind}\r\n{extra}{size}\r\n\r\n".encode() + body)
    return connection


def begin_chat(server, **fields):
    body = json.dumps(fields).encode()
    return begin(server, CHAT, len(body), body)


def read_json(connection):
    with connection:
        response = http.client.HTTPResponse(connection)
        response.begin()
        return response.status, json.loads(response.read())


def read_error(connection):
    status, body = read_json(connection)
    return status, body["error"]


def is_closed_by_server(connection):
    """Reads to the end, which a server that keeps the connection never lets come."""
    with connection:
        try:
            while connection.recv(2**20):
                pass
        except ConnectionResetError:
            pass
        except TimeoutError:
            return False
    return True


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error
