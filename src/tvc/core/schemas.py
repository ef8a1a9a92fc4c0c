"""JSON schemas, to which an answer can be held."""

import json
from functools import lru_cache
from typing import Any

from tvc.core.errors import InputError, first_line

MAX_SCHEMA_CHARACTERS = 100_000
# Free white space would let a model write it for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def checked_schema(schema: Any) -> str:
    """As text, from text, a dict or a pydantic model. Raises unless decoding can be held to it."""
    from llguidance import LLMatcher

    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
        for each in (schema, *schema.get("$defs", {}).values()):  # a model would drop other fields, so none is written
            if "properties" in each:
                each.setdefault("additionalProperties", False)
    try:
        if len(text := schema if isinstance(schema, str) else json.dumps(schema)) > MAX_SCHEMA_CHARACTERS:
            raise ValueError(f"it is over the limit of {MAX_SCHEMA_CHARACTERS:,} characters")
        if fault := LLMatcher.validate_grammar(grammar_of(text)):
            raise ValueError(fault)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(
            f"The JSON schema cannot be used: {first_line(error)[:200]}; correct or simplify it."
        ) from None
    return text


@lru_cache(maxsize=16)
def grammar_of(schema: str) -> str:
    from llguidance import LLMatcher

    spacing: Any = _SPACING
    return LLMatcher.grammar_from_json_schema(schema, overrides=spacing)
