"""A GGUF file's vocabulary as a tokenizer. The file lists tokens, but only names the rule that cuts text into words."""

import math
from dataclasses import dataclass
from typing import Any

from bitlathe.errors import InvalidValue
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # GGUF's types of tokens
SPACE = "\u2581"  # as SentencePiece writes it

CONTRACTION = r"'s|'t|'re|'ve|'m|'ll|'d"
LEAD = r"[^\r\n\p{L}\p{N}]?"  # the one character that may stand before a word
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT_2 = CONTRACTION + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"(?i:{CONTRACTION})|{LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{BLANKS}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{BLANKS}"


@dataclass(frozen=True)
class Rule:
    """What a value of `tokenizer.ggml.pre` stands for."""

    patterns: tuple[str, ...]  # each cuts the pieces that the one before it has left
    takes_whole_words: bool = False  # a word that is a token skips the merges
    adds_bos: bool = False  # unless the file says
    composes: bool = False  # to Unicode's NFC


LLAMA_3 = Rule((_by_words(r"\p{N}{1,3}"),), takes_whole_words=True, adds_bos=True)
QWEN_2 = Rule((_by_words(r"\p{N}"),), composes=True)
RULES = {
    "gpt-2": Rule((GPT_2,)),
    "smollm": Rule((r"\p{N}", GPT_2)),
    "llama-bpe": LLAMA_3,
    "llama3": LLAMA_3,
    "llama-v3": LLAMA_3,
    "smaug-bpe": Rule(LLAMA_3.patterns),
    "dbrx": Rule(LLAMA_3.patterns),
    "qwen2": QWEN_2,
    "qwen35": Rule((_by_words(r"\p{N}", r"\p{L}\p{M}"),), composes=True),
    "deepseek-r1-qwen": QWEN_2,
    "tekken": Rule((_by_case(r"\p{N}"),), takes_whole_words=True, adds_bos=True),
    "gpt-4o": Rule((_by_case(r"\p{N}{1,3}", f"(?i:{CONTRACTION})?"),)),
}


class Vocabulary:
    """The `tokenizer.ggml` keys of a file's metadata. Each method checks what it reads."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        self.metadata = metadata
        if self.get("model") in (None, "none", "no_vocab"):
            raise InvalidValue("it holds no tokenizer; give the folder or the hub name of the original model")
        self.tokens: list[str] = self.list_of("tokens", str)
        self.types: list[int] = self.for_each_token("token_type", int, NORMAL)
        self.ids = {token: number for number, token in enumerate(self.tokens)}  # the last of equal ones

    def get(self, key: str, otherwise: Any = None) -> Any:
        return self.metadata.get(f"tokenizer.ggml.{key}", otherwise)

    def list_of(self, key: str, kind: Any) -> list[Any]:
        items = self.get(key)
        if not isinstance(items, list) or not all(isinstance(item, kind) for item in items):
            raise InvalidValue(f"tokenizer.ggml.{key} is missing, or is no list of the type that GGUF prescribes")
        return items

    def for_each_token(self, key: str, kind: Any, otherwise: Any) -> list[Any]:
        items = [otherwise] * len(self.tokens) if self.get(key) is None else self.list_of(key, kind)
        if len(items) != len(self.tokens):
            raise InvalidValue(f"tokenizer.ggml.{key} has {len(items)} items, but there are {len(self.tokens)} tokens")
        return items

    def id_of(self, role: str, otherwise: int | None = None) -> int:
        number = self.get(f"{role}_token_id", otherwise)
        if not isinstance(number, int) or not 0 <= number < len(self.tokens):
            raise InvalidValue(f"tokenizer.ggml.{role}_token_id is {number}, but there are {len(self.tokens)} tokens")
        return number


def _listed_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    return [merge.partition(" ")[::2] for merge in vocabulary.list_of("merges", str)]


def _byte_level(vocabulary: Vocabulary) -> tuple[Any, bool]:
    if (rule := RULES.get(str(name := vocabulary.get("pre")))) is None:
        raise InvalidValue(
            f"tokenizer.ggml.pre is {name!r}, but must be one of {', '.join(RULES)};"
            " give the folder or the hub name of the original model, for its tokenizer.json"
        )
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, _listed_merges(vocabulary), ignore_merges=rule.takes_whole_words))
    if rule.composes:
        tokenizer.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*cuts, to_bytes]), decoders.ByteLevel()
    return tokenizer, rule.adds_bos


def _merges_by_score(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the token with the best score. JSON has null for -infinity."""
    ids, scores = vocabulary.ids, vocabulary.for_each_token("scores", float | None, 0.0)
    ranked = sorted(ids, key=lambda token: math.inf if (score := scores[ids[token]]) is None else -score)
    return [
        (token[:cut], token[cut:])
        for token in ranked
        if vocabulary.types[ids[token]] == NORMAL
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]


def _sentencepiece(vocabulary: Vocabulary) -> tuple[Any, bool]:
    """Gemma 4's files list its merges."""
    merges = (_listed_merges if vocabulary.get("model") == "gemma4" else _merges_by_score)(vocabulary)
    unknown = vocabulary.tokens[vocabulary.id_of("unknown", 0)]
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, merges, unk_token=unknown, byte_fallback=True))
    into: list[Any] = [normalizers.Replace(" ", SPACE)]
    back = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if vocabulary.get("add_space_prefix", vocabulary.get("model") == "llama"):
        into, back = [normalizers.Prepend(SPACE), *into], [*back, decoders.Strip(" ", left=1)]
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(into), decoders.Sequence(back)
    return tokenizer, True


def _added_tokens(vocabulary: Vocabulary) -> list[Any]:
    """They are found before the text is cut. Phi-3's swallow the blanks after them, which GGUF has no key for."""
    name = str(vocabulary.metadata.get("general.name")).lower()
    is_phi_3 = "phi-3" in name or "phi3" in name
    return [
        AddedToken(
            token,
            special=kind != USER_DEFINED,
            normalized=False,
            rstrip=is_phi_3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
        if kind in (UNKNOWN, CONTROL, USER_DEFINED) and token
    ]


def _framing(vocabulary: Vocabulary, adds_bos: bool) -> Any:
    needs_bos = vocabulary.get("model") == "gemma4"  # though its first files deny it
    before = ["bos"] if needs_bos or vocabulary.get("add_bos_token", adds_bos) else []
    after = ["eos"] if vocabulary.get("add_eos_token", False) else []
    ids = [(role, vocabulary.id_of(role, {"bos": 1, "eos": 2}[role])) for role in before + after]
    return processors.TemplateProcessing(single=[*before, "$A", *after], special_tokens=ids)


def tokenizer_of(metadata: dict[str, Any]) -> tuple[Any, dict[int, int]]:
    """With it come the ids that the library lacks, as a later one has the same text, and that later one for each."""
    vocabulary = Vocabulary(metadata)
    builders = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _sentencepiece}
    if (build := builders.get(str(vocabulary.get("model")))) is None:
        raise InvalidValue(
            f"tokenizer.ggml.model is {vocabulary.get('model')!r}, but must be 'gpt2', 'llama' or 'gemma4'"
        )
    tokenizer, adds_bos = build(vocabulary)
    tokenizer.add_tokens(_added_tokens(vocabulary))
    tokenizer.post_processor = _framing(vocabulary, adds_bos)
    ids = vocabulary.ids
    return tokenizer, {number: ids[token] for number, token in enumerate(vocabulary.tokens) if ids[token] != number}


def chat_settings(metadata: dict[str, Any]) -> dict[str, Any]:
    """The template, and the tokens that it may name."""
    tokens, roles = metadata["tokenizer.ggml.tokens"], {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    ids = {f"{name}_token": metadata.get(f"tokenizer.ggml.{role}_token_id") for name, role in roles.items()}
    named = {
        name: tokens[number] for name, number in ids.items() if isinstance(number, int) and 0 <= number < len(tokens)
    }
    return named | {"chat_template": metadata.get("tokenizer.chat_template")}
