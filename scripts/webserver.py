"""An object store on loopback, for the tests and the benchmark.

It serves a folder over HTTP, counts requests and bytes, and is slow or fails when told to.
"""

import multiprocessing
import os
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_SENT_BYTES = 2**18  # at a time, so that little is counted after a client hangs up


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *args):
        pass

    def reply(self, status, length=0, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": length, **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        server, asked = self.server, self.headers.get("Range")
        if server.closing.is_set():  # a connection may outlive the server
            self.close_connection = True
            return
        server.count(requests=1)
        with server.changed:
            server.requests.append((self.command, self.path, asked))
            fault = server.faults.pop(0) if server.faults and self.command in server.faulty else 0
            server.changed.notify_all()
        time.sleep(server.delay)
        path = server.folder / unquote(urlsplit(self.path).path[1:])
        self.close_connection |= fault in ("stall", "cut")
        if fault == "stall":
            server.closing.wait()
        elif isinstance(fault, tuple):
            self.reply(fault[0], headers={"Retry-After": fault[1]})
        elif isinstance(fault, int) and (fault or not path.is_file()):
            self.reply(fault or 404)
        else:
            with path.open("rb") as file:
                self.send_file(file, asked if server.ranges else None, fault)

    do_HEAD = do_GET

    def send_file(self, file, asked, fault):
        status = os.fstat(file.fileno())
        start, stop, tag = 0, status.st_size, f'"{status.st_mtime_ns}"'
        stamps = {"ETag": tag, "Last-Modified": self.date_time_string(status.st_mtime)}
        headers = stamps if self.server.etags else {}
        if headers and self.headers.get("If-Match", tag) != tag:
            return self.reply(412)
        if self.server.ranges:
            headers["Accept-Ranges"] = "bytes"
        if asked:
            first, last = asked.removeprefix("bytes=").split("-")
            start = int(first) if first else max(stop - int(last), 0)
            stop = min(int(last) + 1, stop) if first and last else stop
            if start >= stop:
                return self.reply(416)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        self.reply(206 if asked else 200, stop - start, headers)
        if self.command == "GET":
            stop = (start + stop) // 2 if fault == "cut" else stop
            step = -(-(stop - start) // 8) if fault == "slow" else _SENT_BYTES
            for at in range(start, stop, step):
                if fault == "slow":
                    time.sleep(0.1)
                self.server.count(size=min(step, stop - at))  # first, as the client may then ask
                self.connection.sendfile(file, at, min(step, stop - at))


class Server(ThreadingHTTPServer):
    """Each reply waits for `delay` seconds. `faults` are answered in turn.

    Each is a status, a status and its Retry-After, "cut" for half a body, "slow" or "stall".
    """

    request_queue_size = 256
    ranges = etags = True
    faulty = ("GET",)

    def __init__(self, folder, delay=0.0):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.delay, self.url = folder, delay, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.faults, self.changed = [], [], threading.Condition()
        self.closing = threading.Event()
        self._counts = multiprocessing.get_context("fork").Array("q", 2)

    def handle_error(self, request, address):
        pass  # clients hang up on what they no longer need

    def count(self, requests=0, size=0):
        with self._counts.get_lock():
            self._counts[0] += requests
            self._counts[1] += size

    def take_counts(self):
        """The requests and the bytes of bodies since the last call."""
        with self._counts.get_lock():
            counts, self._counts[:] = tuple(self._counts), (0, 0)
        return counts

    def gets(self):
        return [(path, asked) for method, path, asked in self.requests if method == "GET"]


@contextmanager
def serving(folder, delay=0.0):
    """From a thread."""
    with Server(folder, delay) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
            thread.join()


@contextmanager
def serving_apart(folder, delay=0.0):
    """From a process, which leaves the client its GIL. Only `url` and `take_counts` are of use."""
    with Server(folder, delay) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        try:
            yield server
        finally:
            process.kill()
            process.join()
