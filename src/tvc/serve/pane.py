"""One reply on the web page, as HTML. What a model or a visitor wrote is escaped."""

import asyncio
from collections.abc import Iterable
from html import escape

from PIL import Image

from tvc.core.storage import Record
from tvc.core.thumbnails import image_uri, with_boxes
from tvc.core.trace import Look
from tvc.serve.service import Order, Reply
from tvc.serve.shown import what_was_shown

STYLE = """
.reply { white-space: pre-wrap; overflow-wrap: anywhere; line-height: 1.5; min-height: 8em }
.reply .reasoning, .reply .note, .reply .status { opacity: 0.65 }
.reply .look { display: block; margin: 8px 0; padding: 6px 12px; border-left: 3px solid #d9730d; font-size: 0.85em }
.pictures { display: flex; flex-wrap: wrap; gap: 6px; align-items: start }
.pictures img { margin: 0.3em 0 0; max-height: 240px; max-width: 100%; border: 1px solid #8884 }
.look .pictures { display: inline-flex; vertical-align: top; margin-right: 6px }
.look .pictures + .pictures { max-width: 300px }
.look .pictures + .pictures img { max-width: 140px }
.notice { padding: 8px 12px; border-left: 3px solid #d33 }
"""


def images_html(images: Iterable[Image.Image], caption: str) -> str:
    tags = "".join(f'<img alt="{caption}" src="{image_uri(image)}">' for image in images)
    return f'<span class="pictures">{tags}</span>'


def notice_html(message: str) -> str:
    return f'<p class="notice" role="alert">{escape(message)}</p>'


class Pane:
    def __init__(self, order: Order, reply: Reply) -> None:
        self._renderer, self._reply = order.renderer.under(order.policy), reply
        self._pieces: list[str] = []
        self._ending = ""

    async def follow(self) -> None:
        async for chunk in self._reply.chunks():
            if reasoning := chunk["delta"].get("reasoning"):
                self._pieces.append(f'<span class="reasoning">{escape(reasoning)}</span>')
            self._pieces.append(escape(chunk["delta"].get("content", "")))
            if "look" in chunk:
                self._pieces.append(await asyncio.to_thread(self._mark, Look.from_record(chunk["look"])))
            if chunk["finish_reason"]:
                self._ending = f'<span class="note">{escape(self._summary(chunk))}</span>'

    def html(self, status: str) -> str:
        """`status` is shown unless the reply has ended."""
        ending = self._ending or f'<span class="status">{status}</span>'
        return f'<div class="reply">{"".join(self._pieces).strip()}\n\n{ending}</div>'

    def _summary(self, last_chunk: Record) -> str:
        usage, reason = self._reply.usage(), last_chunk["no_look_reason"]
        return "".join(
            [
                f"{usage['completion_tokens']} tokens written",
                f", {usage['image_tokens']:,} image tokens read" if usage["image_tokens"] else "",
                ", cut short." if last_chunk["finish_reason"] == "length" else ".",
                f" No look: {reason}." if reason else "",
            ]
        )

    def _mark(self, look: Look) -> str:
        crops = [view for view in look.views if view.is_crop]
        where = images_html(with_boxes(self._renderer.pictures, crops), "Where the model looked")
        what = images_html(what_was_shown(self._renderer, look), "What the model was shown")
        return f'<span class="look">{escape(look.describe().capitalize())}<br>{where}{what}</span>'
