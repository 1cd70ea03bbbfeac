"""Has a server that loads models on demand load one for a client."""

from contextlib import suppress
from dataclasses import replace

from launcher.cli.connect.client import Client
from launcher.cli.connect.loading import load_on
from launcher.cli.connect.requirements import Requirements
from launcher.cli.connect.running import Offer
from launcher.cli.options import Session
from launcher.config import Tag, tagged
from launcher.errors import StokerError
from launcher.server.registry import ServedModel, ServerRecord, as_it_is_now


def described(session: Session, server: ServerRecord) -> ServerRecord:
    """The record with each model's context and abilities, which a server works out when it lists them."""
    settings = session.settings
    if not server.on_demand or all(model.digest for model in server.models):
        return server
    with suppress(StokerError):  # It may not be the server that is chosen.
        Client(server.url, settings.key(), settings.stall_timeout).models()
    return as_it_is_now(settings.home, server)


def loaded(session: Session, server: ServerRecord, model: str, needs: Requirements) -> Offer:
    """Load a model with the context that the server chooses for it, unless that is too short."""
    asked = session.settings.context
    served = _entry(session, server, model)
    needs.check(served.name, served.task, asked, served.calls_tools)
    if asked or not _is_too_short(served, needs):
        served = _load(session, server, model)
    if _is_too_short(served, needs):
        try:
            served = _load(session, server, served.name, context=needs.least_context)
        except StokerError as error:
            if error.cause == "context-too-long":
                needs.check(served.name, context=served.context)
            raise
        session.reporter.fact("Note", f"{server.url} now gives {served.name} {served.context} tokens.")
    return Offer(server, served)


def _is_too_short(model: ServedModel, needs: Requirements) -> bool:
    return model.context is not None and model.context < needs.least_context


def _load(session: Session, server: ServerRecord, model: str, **flags: object) -> ServedModel:
    given = session.settings.given_flags(*tagged(Tag.PLANNING), "engine_args")
    answer = load_on(server, model, given | flags, session)
    plan = answer["plan"]
    served = _entry(session, server, answer["name"])  # The record may be a moment behind the answer.
    return replace(served, context=plan["context"], task=plan["task"]) if plan else served


def _entry(session: Session, server: ServerRecord, name: str) -> ServedModel:
    models = as_it_is_now(session.settings.home, server).models
    return next((model for model in models if model.name == name), ServedModel(name))
