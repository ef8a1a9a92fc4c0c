"""The web page: one question, answered without and with looking back, side by side."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import ExitStack, closing
from html import escape
from typing import Any

import gradio as gr
from fastapi import FastAPI
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tvc.core.images import load_picture, read_file
from tvc.core.problem import Problem
from tvc.core.thumbnails import image_uri
from tvc.core.trace import Look
from tvc.serve.faults import Fault, as_fault
from tvc.serve.service import Order, Reply, Service
from tvc.serve.shown import what_was_shown

_REDRAW_S = 0.1
_VISITORS_AT_ONCE = 8
_STYLE = """
.reply { white-space: pre-wrap; overflow-wrap: anywhere; line-height: 1.5; min-height: 8em }
.reply .reasoning, .reply .note { opacity: 0.65 }
.reply .look { display: block; margin: 8px 0; padding: 6px 12px; border-left: 3px solid #d9730d; font-size: 0.85em }
.reply .look img { margin: 0.3em 0 0; max-height: 130px; border: 1px solid #8884 }
"""
# The page needs no more of Gradio's routes than these. Others fetch URLs or record to disk.
_ROUTES = ("upload", "file=", "queue/", "heartbeat/", "cancel", "info", "startup-events", "app_id")
_ONLY_ITSELF = b"default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'self'"


def add_page(api: FastAPI, service: Service, policy: str) -> ASGIApp:
    async def compare(path: str | None, question: str, spec: str, describes: bool) -> AsyncIterator[list[str]]:
        def read() -> list[Order]:
            problem = Problem(question, load_picture(read_file(path), "that was dropped") if path else None)
            options = {"prompt": "describe"} if describes else {}
            return [service.order(problem, each, options) for each in ("none", None if spec == policy else spec)]

        with ExitStack() as held:
            try:
                orders = await asyncio.get_running_loop().run_in_executor(service.readers, read)
                panes = [_Pane(order, held.enter_context(closing(service.start(order, True)))) for order in orders]
                following = asyncio.gather(*(pane.follow() for pane in panes))
                held.callback(following.cancel)
                while not following.done():
                    await asyncio.wait([following], timeout=_REDRAW_S)
                    yield [pane.html() for pane in panes]
                following.result()
            except Exception as error:
                raise gr.Error(escape(str(as_fault(error))), print_exception=False) from None

    with gr.Blocks(title="tvc", analytics_enabled=False, delete_cache=(600, 3600), fill_width=True) as page:
        gr.HTML(f"<h2>Does {escape(service.name)} answer better when it looks again?</h2>")
        with gr.Row():
            with gr.Column(scale=2):
                image = gr.Image(
                    label="Image", type="filepath", image_mode=None, sources=["upload", "clipboard"], height=260
                )
                question = gr.Textbox(label="Question")
                spec = gr.Textbox(service.model.usual_look if policy == "auto" else policy, label="Policy")
                describes = gr.Checkbox(label="Describe the image first, for a model that answers in a word")
                with gr.Row():
                    ask, stop = gr.Button("Ask", variant="primary"), gr.Button("Stop")
            panes = []
            for name, title in (("plain", "Without looking back"), ("looking", "Looking back")):
                with gr.Column(scale=3):
                    gr.HTML(f"<h3>{title}</h3>")
                    panes.append(gr.HTML(elem_id=name))
        asked = gr.on(
            [ask.click, question.submit], compare, [image, question, spec, describes], panes, show_progress="hidden"
        )
        stop.click(None, cancels=asked)
    page.queue(default_concurrency_limit=_VISITORS_AT_ONCE, max_size=4 * _VISITORS_AT_ONCE, api_open=False)
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])
    quiet: dict[str, Any] = {"footer_links": [], "run_history": False, "enable_monitoring": False, "show_error": False}
    return _Fenced(
        gr.mount_gradio_app(api, page, "/", theme=theme, css=_STYLE, ssr_mode=False, mcp_server=False, **quiet)
    )


class _Pane:
    def __init__(self, order: Order, reply: Reply) -> None:
        self._renderer, self._reply = order.renderer.under(order.policy), reply
        self._pieces: list[str] = []

    async def follow(self) -> None:
        async for chunk in self._reply.chunks():
            if reasoning := chunk["delta"].get("reasoning"):
                self._pieces.append(f'<span class="reasoning">{escape(reasoning)}</span>')
            self._pieces.append(escape(chunk["delta"].get("content", "")))
            if "look" in chunk:
                self._pieces.append(await asyncio.to_thread(self._mark, Look.from_record(chunk["look"])))
            if chunk["finish_reason"]:
                ending = f"{self._reply.usage()['completion_tokens']} tokens"
                ending += ", cut short." if chunk["finish_reason"] == "length" else "."
                ending += f" No look: {chunk['no_look_reason']}." if chunk["no_look_reason"] else ""
                self._pieces.append(f'\n\n<span class="note">{escape(ending)}</span>')

    def html(self) -> str:
        return f'<div class="reply">{"".join(self._pieces).lstrip()}</div>'

    def _mark(self, look: Look) -> str:
        images = (
            f'<img alt="What the model was shown" src="{image_uri(each)}">'
            for each in what_was_shown(self._renderer, look)
        )
        return f'<span class="look">{escape(look.describe().capitalize())}{"".join(images)}</span>'


class _Fenced:
    """Keeps Gradio from fetching anything on a visitor's word, and the page from loading anything from elsewhere."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        _, is_gradio, route = scope.get("path", "").partition("/gradio_api/")
        if is_gradio and (not route.startswith(_ROUTES) or "//" in route or _names_a_url(route, scope.get("body"))):
            return await Fault(400, "The page takes uploaded images only.").response()(scope, receive, send)

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), (b"content-security-policy", _ONLY_ITSELF)]
            await send(message)

        return await self._app(scope, receive, send_with_policy)


def _names_a_url(route: str, body: bytes | None) -> bool:
    paths: list[Any] = []
    if body and route != "upload":
        try:
            json.loads(body, object_hook=lambda fields: paths.append(fields.get("path")))
        except (ValueError, RecursionError):
            return True
    return any("://" in str(path) for path in paths)
