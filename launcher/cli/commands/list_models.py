"""serve list"""

from typing import TYPE_CHECKING, Any

from launcher.cli.options import Session, with_settings
from launcher.cli.output import show, show_table
from launcher.errors import StokerError
from launcher.units import size

if TYPE_CHECKING:
    from launcher.planning.plan import Facts
    from launcher.stores.model_store import Reference

HEAD = ("Model", "Size", "Fits")


@with_settings("backend", "context", "concurrency", "devices", "strict", "profile")
def list_models(session: Session) -> None:
    """List the downloaded models and those of Ollama and LM Studio, and whether each fits this machine."""
    from launcher.facts.sample_model import sample_facts
    from launcher.stores.table import list_local_models

    here = sample_facts(session.settings.with_flags(draft=None, draft_revision=None))
    found = list_local_models(session.settings.home, session.settings.hub)
    described = [_describe(reference, here) for reference in found]

    def for_people() -> None:
        if described:
            show_table([HEAD, *(row for row, _ in described)])
        else:
            show("No models are on this machine yet. Try: serve pull HuggingFaceTB/SmolLM2-135M-Instruct")

    session.answer({"models": [document for _, document in described]}, for_people)


def _describe(reference: "Reference", here: "Facts") -> tuple[tuple[str, ...], dict[str, Any]]:
    """Plan one model, and return its row of the table and its JSON."""
    from launcher.facts.gather import facts_of_local_model
    from launcher.planning.calibrated import best_plan

    model = plan = None
    try:
        facts = facts_of_local_model(reference, here)
        model = facts.models[0]
        plan = best_plan(facts)
        model = plan.model
        outcome = plan.to_json()
        verdict = f"yes: {plan.describe()}"
    except StokerError as refusal:
        outcome = refusal.to_json()
        verdict = _why_not(refusal)
    name = reference.text
    if reference.revision:
        name += f" --revision {reference.revision}"
    if model and model.adapter:
        name += f" (adapter of {model.adapter.base.name})"
    document = {
        "reference": reference.text,
        "revision": reference.revision,
        "store": reference.store.name,
        "bytes": model and model.weights.stored_bytes,
        "adapter": model and model.adapter and model.adapter.to_json(),
        "fits": plan is not None,
        "plan": outcome,
    }
    return (name, size(model.weights.stored_bytes) if model else "-", verdict), document


def _why_not(refusal: StokerError) -> str:
    if refusal.cause != "hub-unreachable":
        return f"no: {refusal.message}"
    if base := refusal.details.get("base"):
        return f"an adapter, whose base {base} is not here"
    return "only some of its files are here"
