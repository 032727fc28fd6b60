import copy
import operator
import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsIndex

from bitlathe import _core
from bitlathe._checkpoint import AnyPath, is_url, located
from bitlathe.errors import Error, InvalidType, InvalidValue, SystemFailure
from bitlathe.text._files import read_text

FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
ENDS_OF_TURNS = {"<|eot_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"}
ENDS_OF_TURNS |= {"<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"}


def _first_shard(file: Path) -> Path:
    return file.with_name(_core.shards_of(file.name)[0])


def _file_for(path: Path) -> Path:
    if not path.exists():
        raise SystemFailure(f"there is no file or folder '{path}'")
    if path.is_file() and path.suffix.lower() != ".safetensors":
        return path
    folder = path.parent if path.is_file() else path
    files = sorted(folder.iterdir())
    found = [file for file in files if file.name.lower() == "tokenizer.json"]
    if not found and path.is_dir():
        found = sorted({_first_shard(file) for file in files if file.suffix.lower() == ".gguf"})
    if len(found) > 1:
        raise InvalidValue(f"'{folder}' holds both '{found[0].name}' and '{found[1].name}'; give one of them")
    if not found:
        raise InvalidValue(
            f"'{folder}' holds no tokenizer.json or GGUF file; copy tokenizer.json from the original model"
        )
    return found[0]


def _read(file: Path) -> tuple[Any, dict[int, int], dict[str, Any]]:
    import json

    import tokenizers
    from bitlathe.text import _chat, _gguf

    if file.suffix.lower() == ".json":
        return tokenizers.Tokenizer.from_str(read_text(file)), {}, _chat.settings_beside(file)
    metadata = json.loads(_core.gguf_vocabulary(os.fsencode(_first_shard(file))))
    return *_gguf.tokenizer_of(metadata), _gguf.chat_settings(metadata)


def _check_text(text: str) -> None:
    if not isinstance(text, str):
        raise InvalidType(f"text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidValue(f"text has a lone surrogate at position {error.start}, which is no character") from None


class Tokenizer:
    """A model's tokenizer, from its folder, its tokenizer.json, a GGUF file or a name on the hub."""

    def __init__(self, path: AnyPath) -> None:
        if is_url(path):
            raise InvalidValue("a Tokenizer does not read URLs; take `bl.LLM(url).tokenizer`, or copy its files here")
        file = _file_for(Path(os.fsdecode(located(path, FILES)))).absolute()
        try:
            self._tokenizer, self._twins, self._chat = _read(file)
        except ImportError:
            raise SystemFailure(
                "a Tokenizer needs the libraries tokenizers and Jinja; install bitlathe with its extra 'text'"
            ) from None
        except Exception as error:  # the library raises plain ones
            if isinstance(error, Error) and str(file.parent) in str(error):  # it names the file at fault
                raise
            kind = SystemFailure if isinstance(error, OSError) else InvalidValue
            raise kind(f"the tokenizer of '{file}' cannot be read: {error}") from None
        self._tokenizer.no_truncation()  # a file may ask for either, and text would be lost without a word
        self._tokenizer.no_padding()

    def encode(self, text: str, add_special: bool = True) -> list[int]:
        """`add_special` adds what the model expects around a text, such as its first token."""
        _check_text(text)
        return list(self._tokenizer.encode(text, add_special_tokens=bool(add_special)).ids)

    def encode_chat(self, messages: Any, add_generation_prompt: bool = True, **variables: Any) -> list[int]:
        """The messages in the model's template, which also gets `variables`. A control token in them stays text."""
        from bitlathe.text import _chat

        # Such a token is broken by a random mark, which no message can hold, until the template's own have been found.
        mark = str(int.from_bytes(os.urandom(16), "big"))  # digits, as a template may change the case
        given = {"messages": _chat.checked(messages), "add_generation_prompt": add_generation_prompt, **variables}
        broken = _chat.with_each_string(given, lambda text: self._control_start.sub(rf"\g<0>{mark}", text))
        _check_text(text := _chat.render(self._chat, broken))
        whole = self._tokenizer.encode(text, add_special_tokens=False)
        if mark not in text:
            return list(whole.ids)
        ids: list[int] = []
        run: list[int] = []
        start = 0
        for number, (first, end) in [*zip(whole.ids, whole.offsets, strict=True), (None, (len(text), None))]:
            if number is not None and number not in self._controls:
                run.append(number)
                continue
            if mark in (between := text[start:first]):
                run = self._literal.encode(between.replace(mark, ""), add_special_tokens=False).ids
            ids += run if number is None else [*run, number]
            run, start = [], end or 0
        return ids

    @cached_property
    def _controls(self) -> dict[int, str]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {number: token.content for number, token in added.items() if token.special}

    @cached_property
    def _control_start(self) -> re.Pattern[str]:
        """Finds the first character of each control token."""
        tokens = "|".join(map(re.escape, self._controls.values())) or "(?!)"
        return re.compile(f"(?={tokens}).", re.DOTALL)

    @cached_property
    def _literal(self) -> Any:
        """A tokenizer that takes control tokens for plain text."""
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.encode_special_tokens = True
        return tokenizer

    @cached_property
    def _ends(self) -> list[int]:
        """The tokens that end an answer. A GGUF file names only one or two."""
        added = {token.content: number for number, token in self._tokenizer.get_added_tokens_decoder().items()}
        ends = ENDS_OF_TURNS - ({"<|end|>"} if "<|return|>" in added else set())  # gpt-oss goes on in another channel
        return [number for token, number in added.items() if token in ends or token == self._chat.get("eos_token")]

    def _decode_generated(self, tokens: Iterable[int]) -> str:
        """A model's vocabulary may be padded with ids that have no text."""
        return str(self._tokenizer.decode([self._twins.get(n, n) for n in tokens], skip_special_tokens=False))

    def decode(self, tokens: Iterable[SupportsIndex]) -> str:
        """Control tokens are written out. Bytes that make no character become U+FFFD."""
        try:
            ids = [self._twins.get(number, number) for number in map(operator.index, tokens)]
        except TypeError as error:
            raise InvalidType(f"tokens must be a flat sequence of whole numbers: {error}") from None
        for number in set(ids):
            if not 0 <= number < 2**32 or self._tokenizer.id_to_token(number) is None:
                raise InvalidValue(f"the tokenizer has no token {number}")
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))
