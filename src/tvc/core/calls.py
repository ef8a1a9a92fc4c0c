"""How a model says where it wants to look: in the form that `train` teaches, or by a zoom tool."""

import json
import re
from contextlib import suppress
from typing import Any

from tvc.core.checks import is_box
from tvc.core.context import LookView

_PLACE = re.compile(r" \[page (\d{1,4}): (\d{1,3}) (\d{1,3}) (\d{1,3}) (\d{1,3})\]\s*\Z")  # in hundredths
TOOL_CALL, TOOL_CALL_END = "<tool_call>", "</tool_call>"
ZOOM_TOOL = {
    "type": "function",
    "function": {
        "name": "image_zoom_in_tool",
        "description": "Show a region of an image more closely.",
        "parameters": {
            "type": "object",
            "properties": {
                "bbox_2d": {
                    "type": "array",
                    "items": {"type": "number"},
                    "minItems": 4,
                    "maxItems": 4,
                    "description": "The region as [x1, y1, x2, y2], from its top left to its bottom right corner.",
                },
                "label": {"type": "string", "description": "What the region holds."},
                "img_idx": {"type": "number", "description": "Which image, counted from 0."},
            },
            "required": ["bbox_2d", "label", "img_idx"],
        },
    },
}


def start_of_call(text: str, opening: str, last_token: str) -> int:
    """Where the text's end begins to be what may yet become a call: white space, its opening, and a place."""

    def may_be_call(at: int) -> bool:
        if not text.startswith(opening, at):
            return opening.startswith(text[at : at + len(opening)])
        after = text[at + len(opening) :]
        is_place = " [page ".startswith(after[:7]) and len(after) < 40
        return opening == TOOL_CALL or len(after) < len(last_token) or is_place

    return len(text[: next(filter(may_be_call, range(len(text) + 1)))].rstrip())


def place_at_end(text: str) -> re.Match[str] | None:
    return _PLACE.search(text[-64:])


def place_text(view: LookView) -> str:
    """What follows the bridge. The box only grows by the rounding."""
    left, top, right, bottom = (round(100 * edge, 6) for edge in view.box)
    return f" [page {view.image + 1}: {left // 1:.0f} {top // 1:.0f} {-(-right // 1):.0f} {-(-bottom // 1):.0f}]"


def called_view(text: str) -> LookView | None:
    """The place that the text ends by asking for, if that can be read."""
    with suppress(ValueError, KeyError, TypeError, RecursionError, OverflowError):
        if place := place_at_end(text):
            image, edges = int(place[1]) - 1, [int(edge) / 100 for edge in place.groups()[1:]]
        else:
            call = json.loads(text.rpartition(TOOL_CALL)[2].rstrip().removesuffix(TOOL_CALL_END))
            arguments: dict[str, Any] = {"img_idx": 0} | (
                call["arguments"] if call["name"] == "image_zoom_in_tool" else {}
            )
            image, edges = int(arguments["img_idx"]), [edge / 1000 for edge in arguments["bbox_2d"]]
        left, top, right, bottom = (min(max(edge, 0.0), 1.0) for edge in edges)
        if image >= 0 and is_box(box := (left, top, right, bottom)):
            return LookView(image, box)
    return None
