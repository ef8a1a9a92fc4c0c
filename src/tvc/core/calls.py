"""How a model says where it wants to look: in the form that `train` teaches, or by a zoom tool."""

import json
import re
from contextlib import suppress
from typing import Any

from tvc.core.checks import is_box
from tvc.core.context import LookView

PLACE = re.compile(r" \[page (\d{1,4}): (\d{1,3}) (\d{1,3}) (\d{1,3}) (\d{1,3})\]\s*\Z")  # in hundredths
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


def start_of_call(text: str, bridge: str, last_token: str) -> int:
    """Where the text's end begins to be what may yet become a call: white space, the bridge, and a place."""

    def may_be_call(rest: str) -> bool:
        if not rest.startswith(bridge):
            return bridge.startswith(rest)
        after = rest[len(bridge) :]
        return len(after) < len(last_token) or (" [page ".startswith(after[:7]) and len(after) < 40)

    return len(text[: next(at for at in range(len(text) + 1) if may_be_call(text[at:]))].rstrip())


def place_text(view: LookView) -> str:
    """What follows the bridge. The box only grows by the rounding."""
    left, top, right, bottom = (round(100 * edge, 6) for edge in view.box)
    return f" [page {view.image + 1}: {left // 1:.0f} {top // 1:.0f} {-(-right // 1):.0f} {-(-bottom // 1):.0f}]"


def called_view(text: str) -> LookView | None:
    """The place that the text ends by asking for, if that can be read."""
    with suppress(ValueError, KeyError, TypeError, RecursionError, OverflowError):
        if place := PLACE.search(text[-64:]):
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
