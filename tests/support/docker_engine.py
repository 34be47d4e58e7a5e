"""A stand-in for Docker's Engine API on a Unix socket. Its containers are real Tritons."""

import json
import re
import socketserver
import struct
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler

from tests.support.processes import Child
from tritune.agent.host import toolchain


class Engine(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, path, environment):
        super().__init__(str(path), _Handler)
        self.environment = environment
        self.created, self.pulled = [], []
        self.containers = {}  # By name: its settings, and its process once started.
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def start_container(self, name):
        settings, triton = self.containers[name][0], toolchain.tritonserver("")
        # There is no namespace to publish ports from, so Triton listens where they would be published.
        outer = {
            inner.split("/")[0]: ports[0]["HostPort"] for inner, ports in settings["HostConfig"]["PortBindings"].items()
        }
        words = [re.sub(r"(?<=-port=)\d+", lambda port: outer[port[0]], word) for word in settings["Cmd"][1:]]
        words = [word.replace("=0.0.0.0", "=127.0.0.1") for word in words]
        variables = (
            self.environment | triton.environment | dict(pair.split("=", 1) for pair in settings.get("Env") or [])
        )
        self.containers[name][1] = Child([triton.path, *triton.arguments, *words], variables)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=None):
        data = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def handle_any(self):
        engine, url = self.server, urllib.parse.urlparse(self.path)
        path, query = re.sub(r"^/v[\d.]+", "", url.path), dict(urllib.parse.parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path == "/version":
            return self.answer(200, {"ApiVersion": "1.45"})
        if path == "/images/create":
            engine.pulled.append(f"{query['fromImage']}:{query['tag']}")
            return self.answer(200, {"status": "done"})
        if path.startswith("/images/"):
            is_there = urllib.parse.unquote(path[len("/images/") : -len("/json")]) in engine.pulled
            return self.answer(200, {"Id": "image"}) if is_there else self.answer(404, {"message": "No such image"})
        if path == "/containers/create":
            engine.created.append(json.loads(body))
            engine.containers[query["name"]] = [engine.created[-1], None]
            return self.answer(201, {"Id": query["name"]})
        name, _, action = path.removeprefix("/containers/").partition("/")
        if name not in engine.containers:
            return self.answer(404, {"message": "No such container"})
        child = engine.containers[name][1]
        if self.command == "DELETE":
            if child:
                child.stop()
            del engine.containers[name]
        elif action == "start":
            engine.start_container(name)
        elif action == "logs":
            text = child.output().encode()
            return self.answer(200, struct.pack(">BxxxL", 1, len(text)) + text)
        else:
            status = "created" if child is None else "running" if child.process.poll() is None else "exited"
            return self.answer(
                200,
                {"Id": name, "Config": {"Tty": False}, "State": {"Status": status, "Pid": child.pid if child else 0}},
            )
        return self.answer(204)

    do_GET = do_POST = do_DELETE = handle_any
