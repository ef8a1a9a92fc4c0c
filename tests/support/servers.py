"""Servers on the loopback address: a scripted OpenAI-compatible one, and our own."""

import http.client
import io
import json
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai

from tvc.core.images import data_url
from tvc.serve.options import ServeOptions
from tvc.serve.run import open_server


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # tests kill their clients
            super().handle()

    def do_GET(self):
        self.server.fetched.append(self.path)
        self._send(200 if self.server.cards else 404, "application/json", json.dumps({"data": self.server.cards}))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request |= {"authorization": self.headers["Authorization"], "path": self.path, "headers": dict(self.headers)}
        self.server.requests.append(request)
        reply = self.server.answer(request)
        if "status" in reply:
            error = {"error": {"message": reply.get("message", "Refused."), "code": reply.get("code")}}
            return self._send(reply["status"], "application/json", json.dumps(error), reply.get("headers", {}))
        if "chunks" in reply:
            return self._send(
                200, "text/event-stream", "".join(f"data: {json.dumps(each)}\n\n" for each in reply["chunks"])
            )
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
    """`server.answer(request)` gives a reply's fields, a stream's `chunks` or a `status`. `server.requests` came in."""
    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.requests, server.url = answer, [], f"http://127.0.0.1:{server.server_port}/v1"
        server.cards, server.fetched = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def serving(model, page=False, options=None, **plan):
    """The official client of `tvc serve`, which runs on a thread. The model is called "tiny"."""
    with open_server(model, ServeOptions(port=0, name="tiny", page=page, **plan), options or {}) as (server, listener):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            with openai.OpenAI(base_url=url, api_key=plan.get("api_key", "none"), max_retries=0) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def image_part(image, kind="PNG"):
    image.save(buffer := io.BytesIO(), kind)
    return {"type": "image_url", "image_url": {"url": data_url(f"image/{kind.lower()}", buffer.getvalue())}}


def asking(question, *images):
    return [{"role": "user", "content": [*map(image_part, images), {"type": "text", "text": question}]}]


@contextmanager
def raw(client, body=None, path="/v1/chat/completions", **headers):
    """A connection on which a request has been sent."""
    with closing(http.client.HTTPConnection(client.base_url.host, client.base_url.port)) as connection:
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, headers)
        yield connection


def fetch(client, *request, **headers):
    with raw(client, *request, **headers) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()
