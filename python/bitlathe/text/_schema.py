"""Which tokens keep a text within a JSON schema, by llguidance."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from bitlathe.errors import InvalidType, InvalidValue, SystemFailure
from bitlathe.text._tokenizer import Tokenizer

try:
    import llguidance
except ImportError:
    raise SystemFailure("a schema needs the library llguidance; install bitlathe with its extra 'text'") from None

WHITESPACE = r"[\x20\x0A\x09]{1,24}"  # without a limit, a small model may write nothing else


class Constraint:
    """Follows one text."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def allowed_after(self, tokens: Sequence[int]) -> bytes:
        """A bit for each token. Once the JSON is whole, only an end token is allowed."""
        self._matcher.consume_tokens(list(tokens))
        bits = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise InvalidValue(f"the schema cannot be followed: {self._matcher.get_error()}")
        return bits


class Schemas:
    def __init__(self, tokenizer: Tokenizer, vocabulary: int, ends: list[int]) -> None:
        if not ends:
            raise InvalidValue("a schema needs a token that ends a text, but the checkpoint names none")
        size = max(vocabulary, tokenizer._tokenizer.get_vocab_size())
        try:
            self._tokenizer = llguidance.LLTokenizer(tokenizer._tokenizer.to_str(), size, ends)
        except ValueError as error:
            raise InvalidValue(f"a schema cannot be used with this tokenizer: {error}") from None

    def constraints(self, schema: Any, count: int) -> list[Constraint]:
        if not isinstance(schema, Mapping | str):
            raise InvalidType(f"schema must be a JSON schema, as a dictionary or as text, not {type(schema).__name__}")
        try:
            text = schema if isinstance(schema, str) else json.dumps(dict(schema))
            grammar = llguidance.LLMatcher.grammar_from_json_schema(text, {"whitespace_pattern": WHITESPACE})
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidValue(f"the schema is no JSON object: {error}") from None
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise InvalidValue(f"the schema cannot be used: {matcher.get_error()}")
        return [Constraint(matcher.deep_copy()) for _ in range(count)]
