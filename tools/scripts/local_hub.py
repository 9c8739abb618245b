"""A stand-in for the Hugging Face hub on a loopback port, for checks that download."""

import hashlib
import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

COMMIT = "a" * 40


def files_of(fixture: Path) -> dict[str, Path]:
    if fixture.is_dir():
        return {path.name: path for path in fixture.iterdir()}
    return {"model-Q4_K_M.gguf": fixture}


def list_entry(name: str, path: Path) -> dict[str, Any]:
    content = path.read_bytes()
    git_hash = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    entry = {"type": "file", "path": name, "oid": git_hash, "size": len(content)}
    if path.suffix in {".gguf", ".safetensors"}:
        entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content)}
    return entry


class Handler(BaseHTTPRequestHandler):
    repositories: dict[str, Path]

    def do_GET(self) -> None:
        owner, name, action, *rest = self.path.removeprefix("/api/models").strip("/").split("/")
        repository = f"{owner}/{name}"
        if repository not in self.repositories:
            self.send_error(404)
        elif action == "revision":
            self.send(200, json.dumps({"sha": COMMIT}).encode())
        elif action == "tree":
            entries = [list_entry(name, path) for name, path in files_of(self.repositories[repository]).items()]
            self.send(200, json.dumps(entries).encode())
        else:
            self.send_file(files_of(self.repositories[repository])[rest[-1]].read_bytes())

    def send_file(self, content: bytes) -> None:
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted is None:
            self.send(200, content)
        else:
            first, last = int(wanted[1]), min(int(wanted[2]), len(content) - 1)
            self.send(206, content[first : last + 1], f"bytes {first}-{last}/{len(content)}")

    def send(self, status: int, body: bytes, content_range: str = "") -> None:
        self.send_response(status)
        self.send_header("Connection", "close")
        self.send_header("Content-Length", str(len(body)))
        if content_range:
            self.send_header("Content-Range", content_range)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


@contextmanager
def local_hub(repositories: dict[str, Path]) -> Iterator[str]:
    """Serves each id from a folder or from one GGUF file, and yields the value for HF_ENDPOINT."""
    handler = type("RepositoryHandler", (Handler,), {"repositories": repositories})
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
