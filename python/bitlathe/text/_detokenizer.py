"""New tokens as text, piece by piece. The text is the same however the tokens are divided among the pieces."""

import codecs
import re
from collections.abc import Sequence

from bitlathe.text._tokenizer import Tokenizer

BROKEN = "\ufffd"  # what bytes that make no character decode to

# A byte-level vocabulary writes each printable byte as itself, and the others as the characters from U+0100 on.
UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
AS_LATIN_1 = dict(enumerate(UNPRINTABLE, 0x100))


class TokenBytes(dict[int, bytes]):
    """The bytes that each token stands for within a text, found at its first use.

    The tokenizer's own `decode` cannot serve: with SentencePiece, one unfinished character makes it lose all those
    before it that are written in bytes too, such as emoji and line breaks.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __missing__(self, token: int) -> bytes:
        self[token] = found = self._bytes_of(token, is_first=False)
        return found

    def at_start(self, token: int) -> bytes:
        """SentencePiece drops a space there."""
        return self._bytes_of(token, is_first=True)

    def _bytes_of(self, token: int, is_first: bool) -> bytes:
        decode = self._tokenizer._decode_generated
        alone = decode([token])
        if BROKEN in alone and BROKEN not in (name := self._name_of(token)):
            byte = re.fullmatch("<0x(..)>", name)
            return bytes.fromhex(byte[1]) if byte else name.translate(AS_LATIN_1).encode("latin-1")
        return (alone if is_first else decode([token, token])[len(alone) :]).encode()

    def _name_of(self, token: int) -> str:
        return str(self._tokenizer._tokenizer.id_to_token(self._tokenizer._twins.get(token, token)))


def certain_length(text: str, markers: Sequence[str]) -> int:
    """How much of a text with no whole marker cannot be the start of one."""
    first = max(len(text) - max(map(len, markers)), 0)
    return next(i for i in range(first, len(text) + 1) if any(marker.startswith(text[i:]) for marker in markers))


class Detokenizer:
    """It holds back what may be the start of a character or of a stop string."""

    def __init__(self, token_bytes: TokenBytes, stops: Sequence[str], starts_a_text: bool) -> None:
        self._token_bytes, self.stops, self._is_at_start = token_bytes, stops, starts_a_text
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.has_stopped = False

    def add(self, tokens: Sequence[int], is_last: bool) -> tuple[str, int]:
        """The text that is now certain, and how many of the tokens it took: all, unless one completes a stop string."""
        parts = [self._token_bytes[token] for token in tokens]
        if tokens and self._is_at_start:
            parts[0], self._is_at_start = self._token_bytes.at_start(tokens[0]), False
        if not self.stops:
            return self._utf8.decode(b"".join(parts), is_last), len(tokens)
        text = ""
        for count, part in enumerate(parts, 1):
            text += self._before_stops(self._utf8.decode(part))
            if self.has_stopped:
                return text, count
        if is_last:
            text += self._before_stops(self._utf8.decode(b"", final=True)) + self._held
        return text, len(tokens)

    def _before_stops(self, characters: str) -> str:
        """Of the held text and the new characters, what can be no part of a stop string."""
        text, self._held = self._held + characters, ""
        if starts := [text.find(stop) for stop in self.stops if stop in text]:
            self.has_stopped = True
            return text[: min(starts)]
        count = certain_length(text, self.stops)
        self._held = text[count:]
        return text[:count]
