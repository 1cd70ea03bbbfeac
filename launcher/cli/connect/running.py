"""Chooses among the models of the servers that are running."""

import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

from launcher.cli.connect.requirements import Requirements
from launcher.config import Policy, Settings, Tag, tagged
from launcher.errors import StokerError, some_of, usage_error
from launcher.flags import flag_of
from launcher.model_names import best_matches
from launcher.server.registry import ServedModel, ServerRecord

# These do not say how a model is to run, or a server's record shows whether it follows them.
NO_REASON_FOR_A_NEW_SERVER = {*Policy.model_fields, "hub", "context", "backend"}


class Offer(NamedTuple):
    server: ServerRecord
    model: ServedModel


def offers_of(servers: Sequence[ServerRecord]) -> list[Offer]:
    """Every model that has not failed, the loaded ones first."""
    offers = [
        Offer(server, model) for server in servers for model in server.models if model.state != "failed"
    ]
    return sorted(offers, key=lambda offer: offer.model.state != "ready")


def with_name(offers: Sequence[Offer], name: str) -> list[Offer]:
    if "/" in name and os.path.exists(name):
        return []  # Another folder may end in the same name.
    names = best_matches(name, (offer.model.name for offer in offers))
    if len(names) > 1:
        raise usage_error(f"{name} may mean several models: {some_of(names)}.", "Give the whole name.")
    return [offer for offer in offers if offer.model.name in names]


def with_files(offers: Sequence[Offer], identities: Collection[str]) -> list[Offer]:
    return [offer for offer in offers if offer.model.digest in identities]


def objection(offer: Offer, needs: Requirements, settings: Settings) -> StokerError | None:
    """Why this model does not do for the client, or is not what the command's flags ask for."""
    model = offer.model
    if error := needs.objection(model.name, model.task, model.context, model.calls_tools):
        return error
    flags = {name: value for name, value in settings.flags().items() if name in tagged(Tag.PLANNING)}
    unmet = [flag_of(name) for name in flags if name not in NO_REASON_FOR_A_NEW_SERVER]
    if "backend" in flags and flags["backend"] != model.backend:
        unmet.append("--backend")
    if "context" in flags and flags["context"] > (model.context or 0):
        unmet.append("--context")
    if settings.has_engine_args_as_flags:
        unmet.append("the arguments after `--`")
    if not unmet:
        return None
    message = f"{model.name} is running already, and may not follow {', '.join(unmet)}."
    return usage_error(message, "Leave that out, or name the model, so that a server is started for it.")


def the_obvious_one(offers: Sequence[Offer], needs: Requirements, settings: Settings) -> Offer:
    """The model that a command without a model's name means. There is at least one offer."""
    objections = [objection(offer, needs, settings) for offer in offers]
    suitable = [offer for offer, error in zip(offers, objections, strict=True) if not error]
    if not suitable:
        raise next(filter(None, objections))
    loaded = [offer for offer in suitable if offer.model.state == "ready"]
    choices = loaded or suitable
    first = choices[0]
    is_one_list = all(offer.server is first.server for offer in choices) and not first.server.on_demand
    if len(choices) == 1 or is_one_list:
        return first
    listed = some_of([f"{offer.model.name} at {offer.server.url}" for offer in choices])
    raise usage_error(f"Several models would do: {listed}.", "Name one, or its server's port.")
