"""The environment that converts pickles."""

from launcher.backend import Environment, Job, Needs, PythonNeeds
from launcher.units import parse_version

SAFE_TORCH = (2, 6)  # before it, `weights_only` could be made to run code (CVE-2025-32434)


class ConversionNeeds(PythonNeeds):
    """Any environment with a safe torch will do. Failing that, the transformers engine's, for the CPU."""

    @property
    def summary(self) -> str:
        return f"{self.torch}, to convert the pickle"

    def pick(self, job: Job) -> Environment | None:
        usable = (found for found in job.environments if {"safetensors", "numpy"} <= found.packages.keys())
        return next((found for found in usable if is_safe_torch(found.packages.get("torch", ""))), None)


def conversion_needs(job: Job) -> Needs:
    return ConversionNeeds.for_tool(job, "transformers", ())


def brings_converter(needs: Needs) -> bool:
    return isinstance(needs, PythonNeeds) and needs.torch is not None and is_safe_torch(needs.torch.version)


def is_safe_torch(torch_version: str) -> bool:
    return parse_version(torch_version) >= SAFE_TORCH
