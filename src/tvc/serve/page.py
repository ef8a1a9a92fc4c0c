"""The web page: one question, answered without and with looking back, side by side."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr
from fastapi import FastAPI
from starlette.types import ASGIApp

from tvc.core.documents import load_pages
from tvc.core.errors import InputError
from tvc.core.images import MAX_PIXELS, Picture, read_file
from tvc.core.problem import Problem
from tvc.serve.faults import as_fault
from tvc.serve.fence import Fenced
from tvc.serve.options import ServeOptions
from tvc.serve.pane import STYLE, Pane, images_html, notice_html
from tvc.serve.service import Order, Service

_REDRAW_S = 0.1
_VISITORS_AT_ONCE = 8
_PREVIEWED_PAGES = 4
_FORM_BYTES = 4096  # what an upload adds to its file
_EXAMPLES = {"receipt": "What is the total?", "chart": "Which fruit sold the most?"}
_POLICIES = {
    "zoom": "Look closer at the places that it reads",
    "contrast": "Prefer words that the picture supports",
    "periodic": "Look again now and then in a long reply",
    "paper": "Look again halfway, as in the paper",
    "auto": "Let the model decide",
}


@dataclass
class _Visit:
    file: Path | None = None
    turn: int = 0  # a new question, or Stop, ends the one before
    answering: bool = False

    def pages(self) -> list[Picture]:
        if not self.file:
            raise InputError("There is no picture yet; upload one, or choose an example.")
        if not self.file.exists():
            raise InputError("The upload has expired; upload it again.")
        return load_pages(read_file(self.file), repr(self.file.name), MAX_PIXELS)

    def take(self, path: str | None) -> str:
        """Returns a preview."""
        self.file = Path(path) if path else None
        try:
            pages = self.pages()[:_PREVIEWED_PAGES] if path else []
            return images_html((page.pixels() for page in pages), "Your picture")
        except InputError as error:
            return notice_html(str(error))

    def take_example(self, name: str) -> tuple[None, str, str]:
        return None, self.take(str(Path(__file__).with_name("examples") / f"{name}.png")), _EXAMPLES[name]

    def stop(self) -> None:
        self.turn += 1


def add_page(api: FastAPI, service: Service, plan: ServeOptions) -> ASGIApp:
    async def compare(visit: _Visit, question: str, spec: str, describes: bool) -> AsyncIterator[list[str]]:
        def read() -> list[Order]:
            if not question.strip():
                raise InputError("The question is empty; write one.")
            problem, options = Problem(question, visit.pages()), {"prompt": "describe"} if describes else {}
            return [service.order(problem, each, options) for each in ("none", None if spec == plan.policy else spec)]

        turn = visit.turn = visit.turn + 1
        while visit.answering:
            await asyncio.sleep(_REDRAW_S)
        visit.answering = True
        with ExitStack() as held:
            held.callback(setattr, visit, "answering", False)
            try:
                orders = await asyncio.get_running_loop().run_in_executor(service.readers, read)
                panes = [Pane(order, held.enter_context(closing(service.start(order, True)))) for order in orders]
                following = asyncio.gather(*(pane.follow() for pane in panes))
                held.callback(following.cancel)
                while not following.done() and visit.turn == turn:
                    yield [pane.html("Working…") for pane in panes]
                    await asyncio.wait([following], timeout=_REDRAW_S)
                if following.done():
                    following.result()
                yield [pane.html("Stopped.") for pane in panes]
            except Exception as error:
                yield [notice_html(str(as_fault(error))), ""]

    first = service.model.usual_look(service.defaults.get("prompt")) if plan.policy == "auto" else plan.policy
    with gr.Blocks(title="tvc", analytics_enabled=False, delete_cache=(600, 3600), fill_width=True) as page:
        visit = gr.State(_Visit())
        gr.HTML(
            f"<h2>Does {escape(service.name)} answer better when it looks again?</h2>"
            "<p>Ask about a picture or a PDF. The model answers twice: as usual, and after looking back at it.</p>"
        )
        with gr.Row():
            with gr.Column():
                upload = gr.File(label="Picture or PDF", height=130)
                with gr.Row():
                    examples = {name: gr.Button(f"Example {name}", size="sm") for name in _EXAMPLES}
                preview = gr.HTML(elem_id="preview")
            with gr.Column():
                question = gr.Textbox(label="Question")
                ways = [(words, name) for name, words in _POLICIES.items()]
                way = gr.Radio(ways, value=first if first in _POLICIES else None, label="How to look back")
                spec = gr.Textbox(first, label="Policy")
                describes = gr.Checkbox(label="Describe the image first, for a model that answers in a word")
                with gr.Row():
                    ask, stop = gr.Button("Ask", variant="primary"), gr.Button("Stop")
        replies = []
        with gr.Row():
            for name, title in (("plain", "Without looking back"), ("looking", "Looking back")):
                with gr.Column(min_width=280):
                    gr.HTML(f"<h3>{title}</h3>")
                    replies.append(gr.HTML(elem_id=name))
        quick: dict[str, Any] = {"show_progress": "hidden", "trigger_mode": "multiple"}
        gr.on([upload.upload, upload.clear], _Visit.take, [visit, upload], preview, **quick)
        for name, button in examples.items():
            button.click(partial(_Visit.take_example, name=name), visit, [upload, preview, question], **quick)
        way.input(None, way, spec, js="way => way")
        gr.on([ask.click, question.submit], compare, [visit, question, spec, describes], replies, **quick)
        stop.click(_Visit.stop, visit, **quick)
    page.queue(default_concurrency_limit=_VISITORS_AT_ONCE, max_size=4 * _VISITORS_AT_ONCE, api_open=False)
    settings: dict[str, Any] = {
        "theme": gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"]),
        "max_file_size": plan.max_body_mib * 2**20 - _FORM_BYTES,
        "footer_links": [],
        **dict.fromkeys(("run_history", "enable_monitoring", "show_error", "ssr_mode", "mcp_server"), False),
    }
    return Fenced(gr.mount_gradio_app(api, page, "/", css=STYLE, **settings))
