"""serve list"""

from typing import TYPE_CHECKING, Any

from launcher.cli.options import Session, with_settings
from launcher.cli.output import show, show_table
from launcher.errors import StokerError
from launcher.units import size

if TYPE_CHECKING:
    from launcher.facts.local_plans import LocalModel

HEAD = ("Model", "Size", "Fits")


@with_settings("backend", "context", "concurrency", "devices", "strict", "profile")
def list_models(session: Session) -> None:
    """List the models in the Hub cache and in Ollama's store, and whether each fits this machine."""
    from launcher.facts.local_plans import plan_local_models

    entries = list(plan_local_models(session.settings))

    def for_people() -> None:
        if entries:
            show_table([HEAD, *map(_row, entries)])
        else:
            show("No models are on this machine yet. Try: serve pull HuggingFaceTB/SmolLM2-135M-Instruct")

    session.answer({"models": list(map(_to_json, entries))}, for_people)


def _row(entry: "LocalModel") -> tuple[str, ...]:
    outcome = entry.outcome
    name = entry.reference.text
    if entry.reference.revision:
        name += f" --revision {entry.reference.revision}"
    if entry.model and entry.model.adapter:
        name += f" (adapter of {entry.model.adapter.base.name})"
    if not isinstance(outcome, StokerError):
        fits = f"yes: {outcome.describe()}"
    elif outcome.cause != "hub-unreachable":
        fits = f"no: {outcome.message}"
    elif base := outcome.details.get("base"):
        fits = f"an adapter, whose base {base} is not here"
    else:
        fits = "only some of its files are here"
    return name, size(entry.model.weights.stored_bytes) if entry.model else "-", fits


def _to_json(entry: "LocalModel") -> dict[str, Any]:
    outcome = entry.outcome
    return {
        "reference": entry.reference.text,
        "revision": entry.reference.revision,
        "store": entry.reference.store.name,
        "bytes": entry.model and entry.model.weights.stored_bytes,
        "adapter": entry.model and entry.model.adapter and entry.model.adapter.to_json(),
        "fits": not isinstance(outcome, StokerError),
        "plan": outcome.to_json(),
    }
