"""A small, ordinary model, for questions that are about an engine and not about a model."""

from dataclasses import replace
from pathlib import Path

from launcher.config import Settings
from launcher.facts.gather import find_installed, find_machine, load_backends, prepared_copies
from launcher.models.model import Model, Weights
from launcher.models.origin import Origin
from launcher.models.shape import read_shape
from launcher.planning.candidate import plan_with
from launcher.planning.plan import Facts, Plan
from launcher.planning.ranking import require_known_backend

CONFIG = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 512, "num_attention_heads": 8}
VALUES = 10**7


def sample_facts(settings: Settings) -> Facts:
    """The facts for a sample model. With --trust-remote-code it brings code, which may need other pins."""
    origin = Origin("MODEL", "a sample model", Path(), {}, "sample")
    weights = Weights("safetensors", (), 2 * VALUES, VALUES, "float16", VALUES)
    model = Model(
        origin, CONFIG, CONFIG, "llama", "LlamaForCausalLM", read_shape(CONFIG), weights, chat_template="-"
    )
    machine = find_machine(settings)
    backends, broken = load_backends()
    model = replace(model, needs_code=settings.trust_remote_code)
    installed = find_installed(backends, machine, settings)
    prepared = prepared_copies(settings)
    return Facts((model,), machine, settings, backends, installed, broken_backends=broken, prepared=prepared)


def sample_plan(name: str, facts: Facts) -> Plan:
    return plan_with(require_known_backend(name, facts), facts.models[0], facts.with_flags(backend=name))
