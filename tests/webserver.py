"""An HTTP server on loopback that serves a folder, and misbehaves on request."""

import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_GET(self):
        server, name = self.server, unquote(urlsplit(self.path).path[1:])
        path, asked = server.folder / name, self.headers.get("Range")
        with server.changed:
            server.requests.append((self.command, self.path, asked))
            fault = server.faults.pop(0) if server.faults and self.command in server.faulty else 0
            server.changed.notify_all()
        if fault == "stall":
            return server.closing.wait()
        if isinstance(fault, tuple):
            self.send_response(fault[0])
            self.send_header("Retry-After", fault[1])
            return self.end_headers()
        if isinstance(fault, int) and (fault or not path.is_file()):
            return self.send_error(fault or 404)
        data, partial = path.read_bytes(), asked and server.ranges
        if partial:
            first, last = map(int, asked.removeprefix("bytes=").split("-"))
            data = data[first : last + 1]
        self.send_response(206 if partial else 200)
        self.send_header("Content-Length", str(len(data)))
        if server.etags:
            self.send_header("ETag", f'"{path.stat().st_mtime_ns}"')
        self.end_headers()
        if fault == "slow":
            for part in range(8):
                time.sleep(0.1)
                self.wfile.write(data[len(data) * part // 8 : len(data) * (part + 1) // 8])
        elif self.command == "GET":
            self.wfile.write(data[: len(data) // 2] if fault == "cut" else data)

    do_HEAD = do_GET


class Server(ThreadingHTTPServer):
    """`faults` are answered in turn.

    Each is a status, a status and its Retry-After, "cut" for half a body, "slow" or "stall".
    """

    request_queue_size = 128
    ranges = etags = True
    faulty = ("GET",)

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.faults, self.changed = [], [], threading.Condition()
        self.closing = threading.Event()

    def gets(self):
        return [(path, asked) for method, path, asked in self.requests if method == "GET"]


@contextmanager
def serving(folder):
    with Server(folder) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()
