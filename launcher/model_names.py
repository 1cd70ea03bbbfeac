"""Finds the models that a name stands for, as people and the clients of other servers write it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

SCHEME = re.compile(r"[a-z][a-z0-9+-]*://")
HUGGING_FACE = re.compile(r"^(hf://|(https?://|ollama://)?(www\.)?(huggingface|hf)\.co/)")
OLLAMA_LIBRARY = re.compile(r"^((registry\.ollama\.ai|ollama\.com)/)?library/")

GGUF_TYPE = r"(?:ud-)?(?:[it]?q\d(?:_[a-z0-9]{1,3}){1,2}|bf16|fp?16|fp?32|mxfp4(?:_moe)?)"
WORD = re.compile(rf"{GGUF_TYPE}(?![a-z0-9])|[^-_:@ ]+")
SIZE = re.compile(r"(\d+x|e)?\d+(\.\d+)?[bm]")  # 8b, 135m, 8x7b, e4b
PACKAGING = re.compile(rf"{GGUF_TYPE}|gguf|hf|awq|gptq|bnb|mlx|qat|fp8|int[48]|[2-8]bit|w[48]a(8|16)")
DETAIL = re.compile(r"a\d+(\.\d+)?b|v\d+(\.\d+)*|\d{4}")  # active parameters, a version, a date
INSTRUCT_WORDS = ("instruct", "it", "chat")
BASE_WORDS = ("base", "pt", "text")
# A maker's name before the family's, as in Meta-Llama-3.1 and bartowski/Qwen_Qwen3.
MAKER = re.compile(r"^([a-z-]+_(?=[a-z]))?(meta-(?=llama))?")


def best_matches(asked: str, names: Iterable[str]) -> list[str]:
    """The names that are most like `asked`. More than one means that it is ambiguous.

    The levels of likeness, closest first:

    1. the same text
    2. the same in any letter case
    3. the same without a store's scheme or `:latest`
    4. the same without an owner or folder, which only one of the two has
    5. the same model in Ollama's style, as `qwen3:8b` is `Qwen/Qwen3-8B` or a GGUF of it
    """
    wanted = _Name.parse(asked)
    distances = {name: _distance(wanted, _Name.parse(name)) for name in names}
    closest = min(filter(None, distances.values()), default=None)
    return [name for name, distance in distances.items() if distance and distance == closest]


def same_family(asked: str, names: Iterable[str]) -> list[str]:
    """The names of the family that `asked` names, of any size and owner. They are only for suggestions."""
    family = _Traits.parse(_Name.parse(asked).model).family
    return [name for name in names if family and family in _Traits.parse(_Name.parse(name).model).family]


def search_words(asked: str) -> str:
    """What to search a hub for: llama3.2:3b gives "llama 3.2 3b"."""
    traits = _Traits.parse(_Name.parse(asked).model)
    words = re.findall(r"[a-z]+|\d[\d.]*", " ".join(traits.words))
    return " ".join([*words, traits.size]).strip()


@dataclass(frozen=True)
class _Name:
    text: str
    store: str  # its scheme, or "" if it names none
    owner: str  # or folder
    model: str  # with its tag, unless that is `latest`

    @classmethod
    def parse(cls, text: str) -> "_Name":
        rest = HUGGING_FACE.sub("hf://", text.strip().casefold())
        scheme = SCHEME.match(rest)
        store = scheme[0] if scheme else ""
        rest = OLLAMA_LIBRARY.sub("", rest.removeprefix(store)).rstrip("/").removesuffix(":latest")
        owner, _, model = rest.rpartition("/")
        return cls(text, store, owner, model)


@dataclass(frozen=True)
class _Traits:
    """What the words of a name say about the model."""

    words: tuple[str, ...]  # of the family
    size: str
    tuning: str  # "instruct", "base", or "" if the name does not say
    details: frozenset[str]  # a format, a quantisation, a version

    @property
    def family(self) -> str:
        """Without separators, so that llama3.2 is Llama-3.2."""
        return "".join(self.words)

    @classmethod
    def parse(cls, model: str) -> "_Traits":
        family: list[str] = []
        size = tuning = ""
        details = set()
        plain = re.sub(rf"\.(?={GGUF_TYPE}\b|gguf$)", "-", MAKER.sub("", model))
        for word in WORD.findall(plain):
            if not family:
                family.append(word)
            elif SIZE.fullmatch(word) and not size:
                size = word
            elif word in INSTRUCT_WORDS:
                tuning = "instruct"
            elif size and word in BASE_WORDS:
                tuning = "base"
            elif PACKAGING.fullmatch(word) or (size and DETAIL.fullmatch(word)):
                details.add(word.replace("fp16", "f16"))
            else:
                family.append(word)
        return cls(tuple(family), size, tuning, frozenset(details))


def _distance(asked: _Name, name: _Name) -> tuple[int, ...] | None:
    """The level of likeness, and the rank within it. None if they name different models."""
    if asked.text == name.text:
        return (1,)
    if asked.text.casefold() == name.text.casefold():
        return (2,)
    if not asked.model or (asked.store and name.store and asked.store != name.store):
        return None
    if asked.model == name.model:
        if asked.owner == name.owner:
            return (3,)
        if not asked.owner or not (name.owner or name.store):
            return (4,)
    is_whole_id = asked.owner and ":" not in asked.model
    if is_whole_id and asked.model != name.model.partition(":")[0]:
        return None  # Qwen/Qwen3-8B and Qwen/Qwen3-8B-AWQ are two repositories.
    is_in_store = asked.store == name.store or asked.store in ("", "hf://")
    if is_in_store and asked.owner in ("", name.owner):
        rank = _rank_in_ollama_style(asked, name)
        return rank and (5, *rank)
    return None


def _rank_in_ollama_style(asked: _Name, name: _Name) -> tuple[int, int] | None:
    """An instruct model comes first, and then the name that adds the least to what was asked."""
    wanted = _Traits.parse(asked.model)
    found = _Traits.parse(name.model)
    if (wanted.family, wanted.size) != (found.family, found.size) or not wanted.details <= found.details:
        return None
    # Ollama's llama3.2:3b is the instruct model, while the Hub's Llama-3.2-3B is the base.
    implies_instruct = not asked.owner and (":" in asked.model or not wanted.size)
    tunings = ["instruct", ""] if implies_instruct and not wanted.tuning else [wanted.tuning]
    if name.store == "ollama://" and not found.tuning:
        is_meant = "instruct" in tunings
        return (0, len(found.details)) if is_meant else None
    if wanted.tuning == "base" and ":" in asked.model:
        tunings.append("")
    if found.tuning not in tunings:
        return None
    return tunings.index(found.tuning), len(found.details)
