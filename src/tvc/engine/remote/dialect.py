"""What one OpenAI-compatible server refuses or spells otherwise, learnt from its refusals."""

import logging
import re
from typing import Any

# Left unsaid, a server would take the checkpoint's own values, which can make all samples the same.
UNRESTRICTED = {"top_p": 1.0, "top_k": -1}
_UNSUPPORTED = re.compile(r"Unsupported (?:parameter|value): \W+(\w+)")  # as OpenAI's reasoning models put it
_NEUTRAL = {"top_p": 1, "top_k": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


def changed_sampling(settings: object) -> dict[str, Any]:
    """Only what was asked for is sent, since servers refuse fields that they do not know."""
    return {
        name: value for name, neutral in _NEUTRAL.items() if (value := getattr(settings, name)) not in (None, neutral)
    }


class Dialect:
    def __init__(self) -> None:
        self._left_out: list[tuple[str, Any]] = []
        self._renamed: dict[str, str] = {}

    def spell(self, body: dict[str, Any]) -> dict[str, Any]:
        kept = (field for field in body.items() if field not in self._left_out)
        return {self._renamed.get(name, name): value for name, value in kept}

    def learn(self, sent: dict[str, Any], refusal: Exception) -> bool:
        """Whether the request would now be sent differently. Nothing that a user chose is left out in silence."""
        unsupported = _UNSUPPORTED.findall(str(refusal))
        refused: list[tuple[str, Any]] = [field for field in UNRESTRICTED.items() if field[0] in str(refusal)]
        if "temperature" in unsupported and sent.get("temperature") == 0 and ("temperature", 0) not in self._left_out:
            logging.getLogger("tvc").warning("The server refuses a temperature of 0, so it samples at its own.")
            refused.append(("temperature", 0))
        self._left_out += [field for field in refused if field not in self._left_out]
        if "max_tokens" in unsupported:
            self._renamed["max_tokens"] = "max_completion_tokens"
        return self.spell(sent) != sent
