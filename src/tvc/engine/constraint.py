"""Holding a sequence to a JSON schema, token by token."""

from functools import lru_cache
from typing import Any

import torch

from tvc.core.errors import InputError, first_line
from tvc.core.schemas import grammar_of
from tvc.models.family import Family


@lru_cache(maxsize=4)
def _vocabulary(family: Family) -> Any:
    from llguidance.hf import from_tokenizer

    size = max(family.text_config.vocab_size, len(family.chat.tokenizer))
    return from_tokenizer(family.chat.tokenizer, size, sorted(family.stop_ids))


class Constraint:
    def __init__(self, schema: str, family: Family) -> None:
        from llguidance import LLMatcher

        self._matcher = LLMatcher(_vocabulary(family), grammar_of(schema), log_level=0)

    def restrict(self, logits: torch.Tensor) -> None:
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        logits.masked_fill_((allowed[: logits.shape[-1]] == 0).to(logits.device), -torch.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)

    @property
    def failure(self) -> InputError | None:
        cause = self._matcher.get_error()
        return (
            InputError(f"The JSON schema is too hard to follow: {first_line(ValueError(cause))[:200]}.")
            if cause
            else None
        )
