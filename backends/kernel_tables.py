"""Reads the tables that scripts/list_kernels.py makes from each pinned engine's own code."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from launcher.backend import Job, Matrix, Scheme, Version, dotted, parse_version

from .quantized_layers import Kernel, QuantizedLayers, parse_tiles

SPLITS = ("whole", "rows", "columns", "parts")


@dataclass(frozen=True)
class KernelTable:
    facts: Mapping[str, Any]  # what is the same on every card
    kernels: list[Mapping[str, Any]]
    attention: list[Mapping[str, Any]]
    architectures: Mapping[str, Mapping[str, Any]]  # only those that do not run on every card

    def card(self, capability: Version) -> str:
        """The card of the table that stands for this one: the newest that is not newer."""
        cards: list[str] = self.facts["cards"]
        return next((card for card in reversed(cards) if parse_version(card) <= capability), cards[0])

    def kernel(self, capability: Version, scheme: str, layer: str, dtype: str) -> Kernel | None:
        card = self.card(capability)
        for row in self.kernels:
            is_for_layer = scheme in row["schemes"] and layer in row["layers"]
            if is_for_layer and card in row["cards"] and dtype in row["dtypes"]:
                tiles = {split: parse_tiles(row[split]) for split in SPLITS if split in row}
                return Kernel(row["kernel"], tiles, row.get("option"))
        return None

    def layers(self, job: Job, matrices: tuple[Matrix, ...]) -> QuantizedLayers:
        """These matrices, with the table's kernels for the job's card."""

        def find_kernel(scheme: Scheme, layer: str, dtype: str) -> Kernel | None:
            return self.kernel(job.device.capability, scheme.name, layer, dtype)

        return QuantizedLayers(job, matrices, find_kernel)

    def where_else(self, scheme: Scheme, layer: str) -> str:
        """The cards that have a kernel for the scheme, in words. Empty if none has."""
        rows = [row for row in self.kernels if scheme.name in row["schemes"] and layer in row["layers"]]
        return self._in_words([card for row in rows for card in row["cards"]]) if rows else ""

    def _in_words(self, cards: list[str]) -> str:
        ordered = sorted(set(cards), key=parse_version)
        if ordered == self.facts["cards"][-len(ordered) :]:
            return f"compute capability {ordered[0]} or more"
        return f"compute capability {' or '.join(ordered)}"

    def require_architecture(self, job: Job, name: str, like: str | None = None) -> None:
        """Refuse an architecture that has no kernels for the job's card. `like` is its name in the table."""
        row = self.architectures.get(like or name)
        if row is None or job.device.kind != "cuda" or self.card(job.device.capability) in row["cards"]:
            return
        if row["cards"]:
            present = f"the {job.device.name} has {dotted(job.device.capability)}"
            message = (
                f"{job.engine} has kernels for {name} only on {self._in_words(row['cards'])}, and {present}."
            )
            job.predict_failure("device-unsupported", message, "Use a GGUF file of this model.")
        elif not job.named_environment:
            message = f"{job.engine} needs kernels for {name} that its package does not hold."
            job.predict_failure(
                "architecture-unsupported", message, "Give --engine-python an install with them."
            )


@cache
def kernel_table(name: str) -> KernelTable:
    lines = (Path(__file__).parent / "architectures" / f"{name}-kernels.jsonl").read_text().splitlines()
    facts, *rows = map(json.loads, lines)
    return KernelTable(
        facts,
        kernels=[row for row in rows if "schemes" in row],
        attention=[row for row in rows if "demand" in row],
        architectures={row["architecture"]: row for row in rows if "architecture" in row},
    )
