"""One sequence's pieces as an item of `choices`, in the shapes of chat and of plain completion."""

import codecs
import json
import secrets
import string
from collections.abc import Iterator

from bitlathe._llm import LLM, Completion, LogProbabilities, _joined
from bitlathe.serve._bodies import Object
from bitlathe.serve._call_syntax import Call
from bitlathe.serve._prompts import Work

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def _token_text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _tool_call(call: Call) -> Object:
    identifier = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))  # as Mistral needs it
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": identifier, "type": "function", "function": function}


class Choice:
    """Give `whole` all the pieces, or `chunk` each run of them in turn."""

    def __init__(self, llm: LLM, work: Work, index: int) -> None:
        self._llm, self._work, self._index = llm, work, index
        self.tokens = self.cached_tokens = 0

    def chunk(self, pieces: list[Completion]) -> Object:
        raise NotImplementedError

    def whole(self, pieces: list[Completion]) -> Object:
        return self.chunk(pieces)

    def _counted(self, pieces: list[Completion]) -> Completion:
        piece = pieces[0] if len(pieces) == 1 else _joined(pieces)
        self.tokens += len(piece.tokens)
        self.cached_tokens = pieces[-1].cached_tokens
        return piece

    def _scored(self, piece: Completion) -> Iterator[tuple[int, LogProbabilities]]:
        """The model's end token is not in the text, so it is not listed. One that completes a stop string is."""
        tokens = piece.tokens
        if piece.finish_reason == "stop" and tokens:
            is_end = not self._work.options["stop"] or tokens[-1] in self._llm.tokenizer._controls
            tokens = tokens[:-1] if is_end else tokens
        return zip(tokens, piece.logprobs or (), strict=False)


class TextChoice(Choice):
    def __init__(self, llm: LLM, work: Work, index: int) -> None:
        super().__init__(llm, work, index)
        self._utf8, self._offset = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def chunk(self, pieces: list[Completion]) -> Object:
        piece = self._counted(pieces)
        logprobs = None if piece.logprobs is None else self._logprobs(piece)
        return {"index": self._index, "text": piece.text, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _logprobs(self, piece: Completion) -> Object:
        columns: Object = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        bytes_of = self._llm._token_bytes
        for token, scores in self._scored(piece):
            top: dict[str, float] = {}
            for other, logprob in (scores.likeliest | {token: scores.chosen}).items():
                top.setdefault(_token_text(bytes_of[other]), max(logprob, LEAST_LOGPROB))  # two may read the same
            columns["tokens"].append(_token_text(bytes_of[token]))
            columns["token_logprobs"].append(max(scores.chosen, LEAST_LOGPROB))
            columns["top_logprobs"].append(top)
            columns["text_offset"].append(self._offset)
            self._offset += len(self._utf8.decode(bytes_of[token]))
        return columns


class ChatChoice(Choice):
    def __init__(self, llm: LLM, work: Work, index: int) -> None:
        super().__init__(llm, work, index)
        self._splitter = work.new_splitter()
        self._parser = None if work.tools is None else work.tools.parser()
        self._most_calls = None if work.tools is None else work.tools.most_calls

    def chunk(self, pieces: list[Completion]) -> Object:
        is_first = self.tokens == 0
        piece = self._counted(pieces)
        reason = piece.finish_reason
        reasoning, text = self._splitter.add(piece.text or "", reason is not None)
        delta: Object = {"role": "assistant"} if is_first else {}
        if reasoning:
            delta["reasoning_content"] = reasoning
        if self._parser is not None:
            text = self._parser.add(text)
            rest, calls = ("", []) if reason is None else self._parser.finish()
            text += rest
            if calls:
                delta["tool_calls"] = [_tool_call(c) | {"index": i} for i, c in enumerate(calls[: self._most_calls])]
                reason = "tool_calls" if reason == "stop" else reason
        if text:
            delta["content"] = text
        logprobs = None if piece.logprobs is None else {"content": self._logprobs(piece, is_first), "refusal": None}
        return {"index": self._index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

    def whole(self, pieces: list[Completion]) -> Object:
        choice = self.chunk(pieces)
        delta = choice.pop("delta")
        for call in delta.get("tool_calls", ()):
            del call["index"]
        return choice | {"message": {"content": None if "tool_calls" in delta else "", "refusal": None} | delta}

    def _logprobs(self, piece: Completion, is_first: bool) -> list[Object]:
        def entry(token: int, logprob: float) -> Object:
            data = self._llm._token_bytes.at_start(token) if is_first and not entries else self._llm._token_bytes[token]
            return {"token": _token_text(data), "bytes": list(data), "logprob": max(logprob, LEAST_LOGPROB)}

        entries: list[Object] = []
        for token, scores in self._scored(piece):
            top = [entry(*other) for other in scores.likeliest.items()]
            entries.append(entry(token, scores.chosen) | {"top_logprobs": top})
        return entries
