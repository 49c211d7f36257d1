import http.client
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.1)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def moto_server():
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: is_listening(port), 120, "the S3 server")
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


FAULTS = ("500", "503", "reset", "lost answer", "half an answer")


class _FlakyHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if fault := self.server.choose_fault(self.command, self.path):
            self.server.faults.append((self.command, fault))
        if fault in ("500", "503"):
            code = {"500": "InternalError", "503": "ServiceUnavailable"}[fault]
            body = f"<Error><Code>{code}</Code><Message>Please try again.</Message></Error>".encode()
            return self.answer(int(fault), [("Content-Length", len(body))], body * (self.command != "HEAD"))
        if fault == "reset":
            return self.reset()
        store = http.client.HTTPConnection(self.server.store)
        store.request(self.command, self.path, sent, {k: v for k, v in self.headers.items() if k != "Expect"})
        response = store.getresponse()
        body = response.read()
        store.close()
        if fault != "lost answer":
            self.answer(response.status, response.getheaders(), body[: len(body) // 2] if fault else body)
        return self.reset() if fault else None

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True


@contextmanager
def flaky_proxy(endpoint):
    """Stand before a server on loopback. Set `choose_fault(method, path)` to give one of FAULTS, or None."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _FlakyHandler, bind_and_activate=False) as proxy:
        proxy.request_queue_size = 1024
        proxy.server_bind()
        proxy.server_activate()
        proxy.store, proxy.endpoint = endpoint.removeprefix("http://"), f"http://127.0.0.1:{proxy.server_port}"
        proxy.choose_fault, proxy.faults = lambda method, path: None, []
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
