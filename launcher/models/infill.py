"""Fill-in-the-middle: the tokens that lay out the text before and after a gap."""

from collections.abc import Container, Mapping
from dataclasses import dataclass

# In the order in which a prompt has them: before the prefix, before the suffix, and before the middle.
SPELLINGS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite Code, CodeShell
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001 (DeepSeek)
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),
    ("<|plamo:fim_prefix|>", "<|plamo:fim_suffix|>", "<|plamo:fim_middle|>"),
)
# These models read the suffix first.
SUFFIX_FIRST = (
    ("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>"),  # Seed-Coder
    ("[PREFIX]", "[SUFFIX]", ""),  # Codestral
)
REPOSITORY = ("<|repo_name|>", "<repo_name>", "<reponame>", "<|fim_repo|>")
FILE_SEPARATOR = ("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|plamo:file_separator|>")
OTHER_ENDS = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>", "<EOT>", "<|endoftext|>")


@dataclass(frozen=True)
class Infill:
    prefix: str
    suffix: str
    middle: str
    is_suffix_first: bool = False
    repository: str | None = None
    file_separator: str | None = None
    ends: tuple[str, ...] = ()  # the tokens that end a middle, besides the model's end tokens

    def prompt(self, before: str, after: str, other_files: Mapping[str, str] | None = None) -> str:
        """The text after which the model writes what belongs between `before` and `after`."""
        parts = [self.prefix + before, self.suffix + after]
        if self.is_suffix_first:
            parts.reverse()
        return self._context(other_files or {}) + "".join(parts) + self.middle

    def _context(self, files: Mapping[str, str]) -> str:
        if not files:
            return ""
        if self.file_separator is None:
            return "".join(f"{text}\n\n" for text in files.values())
        start = f"{self.repository}project\n" if self.repository else ""
        listed = "".join(f"{self.file_separator}{name}\n{text}" for name, text in files.items())
        return f"{start}{listed}{self.file_separator}current\n"


def find_infill(markers: Container[str], special_tokens: Mapping[str, str]) -> Infill | None:
    """How a model with these tokens fills a gap, or None if it cannot."""
    spellings = [*SPELLINGS, *SUFFIX_FIRST]
    if {"prefix_token", "suffix_token", "middle_token"} <= special_tokens.keys():
        spellings.append(
            (special_tokens["prefix_token"], special_tokens["suffix_token"], special_tokens["middle_token"])
        )
    for spelling in spellings:
        if all(token in markers for token in spelling if token):
            repository = next((token for token in REPOSITORY if token in markers), None)
            separator = next((token for token in FILE_SEPARATOR if token in markers), None)
            ends = tuple(token for token in (*spelling, *FILE_SEPARATOR, *OTHER_ENDS) if token in markers)
            return Infill(*spelling, spelling in SUFFIX_FIRST, repository, separator, ends)
    return None
