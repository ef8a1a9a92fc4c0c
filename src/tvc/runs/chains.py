"""The paper's filters on a chain of thought, shared by `distill` and `curate`."""

from dataclasses import dataclass

from tvc.core.checks import check_count
from tvc.core.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Lengths:
    """How long a chain may be. The defaults are the paper's.

    Attributes:
        min_tokens: Shorter chains are dropped.
        max_tokens: Longer chains are dropped.
    """

    min_tokens: int = 200
    max_tokens: int = 8000

    def __post_init__(self) -> None:
        check_count("min_tokens", self.min_tokens, 0)
        check_count("max_tokens", self.max_tokens, 1)
        if self.min_tokens > self.max_tokens:
            raise InputError(f"min_tokens {self.min_tokens} is above max_tokens {self.max_tokens}; lower it.")

    def fault(self, tokens: int) -> str | None:
        return "too_short" if tokens < self.min_tokens else "too_long" if tokens > self.max_tokens else None
