"""A scripted OpenAI-compatible server on the loopback address."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # tests kill their clients
            super().handle()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"authorization": self.headers["Authorization"]})
        reply = self.server.answer(request)
        if "status" in reply:
            error = {"error": {"message": "Refused.", "code": reply.get("code")}}
            return self._send(reply["status"], "application/json", json.dumps(error), reply.get("headers", {}))
        fields = {name: reply[name] for name in ("reasoning", "reasoning_content", "content") if name in reply}
        ending = {"finish_reason": reply.get("finish_reason", "stop")}
        usage = {"usage": {"prompt_tokens": 10, "completion_tokens": len(" ".join(fields.values()).split())}}
        if not request.get("stream") or reply.get("whole"):
            return self._send(200, "application/json", json.dumps({"choices": [{"message": fields} | ending]} | usage))
        deltas = [{name: half} for name, text in fields.items() for half in (text[:3], text[3:])]
        chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
        chunks += [] if reply.get("cut") else [{"choices": [{"delta": {}} | ending]}, {"choices": []} | usage]
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        self.close_connection = bool(reply.get("cut"))
        return self._send(200, "text/event-stream", events, missing=99 * (reply.get("cut") == "connection"))

    def _send(self, status, kind, text, headers=None, missing=0):
        self.send_response(status)
        for name, value in {"Content-Type": kind, "Content-Length": len(text) + missing, **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def chat_server(answer=None):
    """`server.answer(request)` gives a reply's fields, or a `status`. `server.requests` lists what came in."""
    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.requests, server.url = answer, [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
