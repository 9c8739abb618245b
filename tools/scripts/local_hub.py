"""Serves one folder on loopback as the Hugging Face repository `org/name`, for checks that download."""

import hashlib
import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "a" * 40


def listing(folder: Path) -> list[dict[str, object]]:
    entries: list[dict[str, object]] = []
    for file in sorted(folder.iterdir()):
        content = file.read_bytes()
        git_blob = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
        entry: dict[str, object] = {"type": "file", "path": file.name, "oid": git_blob, "size": len(content)}
        if file.suffix in (".safetensors", ".gguf"):
            entry["lfs"] = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content)}
        entries.append(entry)
    return entries


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    """Yields the value for `HF_ENDPOINT`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if "/revision/" in self.path:
                self.answer(json.dumps({"sha": COMMIT}).encode())
            elif "/tree/" in self.path:
                self.answer(json.dumps(listing(folder)).encode())
            else:
                self.answer((folder / Path(self.path).name).read_bytes())

        def answer(self, content: bytes) -> None:
            asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", ""))
            self.send_response(206 if asked else 200)
            if asked:
                first, last = int(asked[1]), min(int(asked[2]), len(content) - 1)
                self.send_header("content-range", f"bytes {first}-{last}/{len(content)}")
                content = content[first : last + 1]
            self.send_header("content-length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, format: str, *arguments: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
