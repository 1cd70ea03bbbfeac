"""The tags of GGUF files, such as Q4_K_M or UD-Q4_K_XL. As on the Hub, they come from the files' names."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePosixPath

from launcher.models.file_selection import SHARD

TAG = re.compile(
    r"(?<![a-z0-9])(?:ud-)?"
    r"(?:[it]?q\d(?:_[a-z0-9]{1,3})*|b?f16|fp16|fp?32|f8_e4m3|mxfp4(?:_moe)?|nvfp4|i2_s)"
    r"(?![a-z0-9])",
    re.I,
)
# These words say how a file was quantised, not which model it holds.
IMPORTANCE_MATRIX_WORD = re.compile(r"(?<![a-z0-9])(?:imatrix|imat|i1)(?![a-z0-9])")
PLAIN_GGUF_TYPES = {"float16": "F16", "bfloat16": "BF16", "float32": "F32"}
# The types that a model can be converted to, and the value of --quantize whose memory is enough for each.
BITS_OF_GGUF_TYPES = {
    "Q8_0": "8bit",
    "Q6_K": "6bit",
    **dict.fromkeys(("Q5_K_M", "Q5_K_S", "Q5_0"), "5bit"),
    **dict.fromkeys(("Q4_K_M", "Q4_K_S", "Q4_0", "IQ4_NL", "IQ4_XS"), "4bit"),
}
ANY_FILE = "latest"  # the tag that Ollama writes where none was given


def tag_in_name(name: str) -> str | None:
    """The last tag in a file's path."""
    found = TAG.findall(name)
    return found[-1].upper() if found else None


def tags_in_names(names: Iterable[str]) -> list[str]:
    """The tags that choose a model among these files."""
    gguf_files = (name for name in names if name.lower().endswith(".gguf"))
    return sorted(set(filter(None, tags_of_models(gguf_files).values())))


def tags_of_models(names: Iterable[str]) -> dict[str, str]:
    """Each file's tag, which is empty if it has none. Projectors are left out: they have tags too."""
    return {name: tag_in_name(name) or "" for name in names if "mmproj" not in name.lower()}


def stem_of(name: str) -> str:
    """A file's name without its folder, its part number and its ending."""
    base = PurePosixPath(name).name
    if part := SHARD.fullmatch(base):
        return part["stem"]
    return re.sub(r"(?i)\.(gguf|bin)$", "", base)


def model_name_in(name: str) -> str:
    """The letters and digits that the names of a repository and of all its model's files share."""
    without_tag = TAG.sub("", stem_of(name)).lower()
    return re.sub(r"gguf|[\W_]", "", IMPORTANCE_MATRIX_WORD.sub("", without_tag))


def names_with_tag(tags: Mapping[str, str], asked: str) -> list[str]:
    """The files that `asked` names, by the strictest rule that finds any. `tags` has each file's tag."""
    wanted = asked.upper()
    as_word = re.compile(rf"(?:^|[-._/]){re.escape(asked)}(?:$|[-./])", re.I)
    rules: tuple[Callable[[str], object], ...] = (
        lambda name: stem_of(name).upper() == stem_of(asked).upper(),
        lambda name: tags[name] == wanted,
        lambda name: tags[name].removeprefix("UD-").removesuffix("_MOE") == wanted,
        lambda name: tags[name].replace("FP", "F") == wanted.replace("FP", "F"),  # FP16 is F16.
        as_word.search,
    )
    for rule in rules:
        if found := list(filter(rule, tags)):
            return found
    return []
