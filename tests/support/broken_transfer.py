"""broken_transfer.py COMMAND...: run it, with the URL of a page as its last argument.

The first transfer of the page breaks off in the middle. This is a program and not a fixture, so
that it can run inside a sandbox.
"""

import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

PAGE = "".join(f"line {number}\n" for number in range(20_000))


class Handler(BaseHTTPRequestHandler):
    has_broken = False

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(PAGE)))
        self.end_headers()
        self.wfile.write((PAGE if Handler.has_broken else PAGE[: len(PAGE) // 2]).encode())
        Handler.has_broken = True


if __name__ == "__main__":
    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.exit(subprocess.call([*sys.argv[1:], f"http://127.0.0.1:{server.server_port}/"]))
