"""Local stand-ins for outside services: an OpenAI-compatible model, and the Hub's routes for uploads."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def json_server(answer):
    """Yields its URL. `answer(method, path, headers, body)` returns a status and what to send."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, value = answer(self.command, self.path.partition("?")[0], self.headers, body)
            data = json.dumps(value).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data if self.command != "HEAD" else b"")

        do_GET = do_POST = do_HEAD = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def chat_model(reply):
    """`reply(messages)` returns a text, or an HTTP status."""

    def answer(method, path, headers, body):
        text = reply(json.loads(body)["messages"])
        if isinstance(text, int):
            return text, {"error": {"message": "refused"}}
        return 200, {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}]}

    return json_server(answer)


class Hub:
    TOKEN = "hf_written_for_this_test"

    def __init__(self):
        self.is_private = {}  # by repository
        self.files = {}

    def __call__(self, method, path, headers, body):
        if path == "/api/validate-yaml":
            return 200, {}
        if headers.get("Authorization") != f"Bearer {self.TOKEN}":
            return 401, {"error": "Invalid credentials"}
        root = f"http://{headers['Host']}"
        if path == "/api/repos/create":
            fields = json.loads(body)
            name = f"{fields.get('organization') or 'me'}/{fields['name']}"
            status = 409 if name in self.files else 200
            self.is_private.setdefault(name, bool(fields.get("private") or fields.get("visibility") == "private"))
            self.files.setdefault(name, {})
            return status, {"url": f"{root}/{name}"}
        owner, model, *action = path.removeprefix("/api/models/").split("/")
        name = f"{owner}/{model}"
        if name not in self.files:
            return 404, {"error": "Repository not found"}
        if action[:1] == ["preupload"]:
            listed = json.loads(body)["files"]
            return 200, {
                "files": [{"path": each["path"], "uploadMode": "regular", "shouldIgnore": False} for each in listed]
            }
        if action[:1] == ["commit"]:
            entries = [entry["value"] for entry in map(json.loads, body.splitlines()) if entry["key"] == "file"]
            self.files[name] |= {entry["path"]: base64.b64decode(entry["content"]) for entry in entries}
            return 200, {"commitUrl": f"{root}/{name}/commit/{'a' * 40}", "commitOid": "a" * 40}
        siblings = [{"rfilename": file} for file in self.files[name]]
        return 200, {"id": name, "private": self.is_private[name], "siblings": siblings}
