"""Turns what a command names (a model, a server or nothing) into a client of a ready model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

from launcher.cli.connect import on_demand, running, temporary
from launcher.cli.connect.client import Client, Refusal
from launcher.cli.connect.requirements import Requirements
from launcher.cli.connect.running import Offer
from launcher.cli.options import Session
from launcher.config import Tag, tagged
from launcher.errors import StokerError, some_of, usage_error
from launcher.flags import options
from launcher.model_names import best_matches
from launcher.server.registry import ServerRecord, as_it_is_now, find_server, running_servers

if TYPE_CHECKING:
    from launcher.planning.plan import Facts

POLL_SECONDS = 0.1
A_TOOL = {"type": "function", "function": {"name": "ping", "description": "Ping.", "parameters": {}}}


@contextmanager
def connected(
    session: Session, wanted: str | None, name: str | None, needs: Requirements
) -> Iterator[Client]:
    """`wanted` is a model, or a server's port, pid or URL. `name` picks one of a running server's models.

    A server that had to be started ends with the block, unless another client has come to share it.
    """
    settings = session.settings
    key = settings.key()
    with ExitStack() as stack:
        if wanted and _is_a_servers_url(wanted):
            client = Client(wanted.rstrip("/").removesuffix("/v1"), key, settings.stall_timeout, name)
        else:
            server, model = _find_or_start(session, wanted, name, needs, stack)
            needs.check(model.name, model.task, model.context, model.calls_tools)
            client = Client(
                server.url, key, settings.stall_timeout, model.name, model.context, model.takes_images
            )
        if needs.least_context:
            client = _tried(session, client, needs)
        yield client


def _is_a_servers_url(text: str) -> bool:
    from launcher.credentials import refuse_credential_in
    from launcher.stores.table import parse_reference

    if not text.lower().startswith(("http://", "https://")):
        return False
    refuse_credential_in(text)
    try:
        parse_reference(text)
    except StokerError:
        return True
    return False


def _find_or_start(
    session: Session, wanted: str | None, name: str | None, needs: Requirements, stack: ExitStack
) -> Offer:
    settings = session.settings
    if name or (wanted and wanted.isdecimal()):
        server = find_server(settings.home, wanted)
        offers = [Offer(server, model) for model in server.models]
        if name and len(offers) > 1:  # Any name reaches an only model.
            offers = running.with_name(offers, name)
        if not offers:
            message = f"The server at {server.url} has no {name or 'model'}."
            raise StokerError(
                "model-not-found", message, "`serve ps` lists its models, and `serve load` adds one."
            )
        return _join(session, running.the_obvious_one(offers, needs, settings), needs, stack)

    servers = running_servers(settings.home)
    if needs.least_context:
        servers = [on_demand.described(session, server) for server in servers]
    offers = running.offers_of(servers)
    if not wanted and offers:
        return _join(session, running.the_obvious_one(offers, needs, settings), needs, stack)
    wanted = wanted or settings.model
    if not wanted:
        raise _no_model(session, needs)
    return _for_model(session, wanted, servers, needs, stack)


def _for_model(
    session: Session, wanted: str, servers: list[ServerRecord], needs: Requirements, stack: ExitStack
) -> Offer:
    """A server that has the model; or else one that loads models on demand; or else a new one."""
    settings = session.settings
    whole_name = cache(partial(session.whole_name, wanted))  # Both take time, and may not be needed.
    gather = cache(lambda: _gather(session, whole_name()))
    offers = running.offers_of(servers)
    found = running.with_name(offers, wanted)
    if offers and not found:
        identities = [model.origin.identity for model in gather().models]
        found = running.with_files(offers, identities)
    for offer in found:
        if not running.objection(offer, needs, settings):
            return _join(session, offer, needs, stack)

    for server, model in found:
        if server.on_demand:
            return on_demand.loaded(session, server, model.name, needs)
    needs.check_files(gather())
    for server in servers:
        if server.on_demand:
            return on_demand.loaded(session, server, whole_name(), needs)

    flags: dict[str, object] = {}
    if needs.least_context:
        from launcher.cli.connect.agent_plan import flags_for_agent

        flags = flags_for_agent(gather(), needs)
    for offer in found:
        if error := running.objection(offer, needs, settings):
            remedy = f"`serve stop {offer.server.port}` would free its memory."
            session.reporter.fact("Note", f"At {offer.server.url}, {error.message} {remedy}")
    given = {name: value for name, value in settings.flags().items() if name not in tagged(Tag.DEFAULTS)}
    given["verbose"] = session.reporter.verbose
    arguments = [whole_name(), *options(**given | flags), "--", *session.invocation.after_dashes]
    server = stack.enter_context(temporary.started(session, arguments))
    note = f"This server ends with {needs.client}. `serve MODEL --detach` starts one that stays."
    session.reporter.fact("Note", note)
    return Offer(server, server.models[0])


def _gather(session: Session, model: str) -> "Facts":
    from launcher.config.model_list import listed_models
    from launcher.facts.gather import gather_each

    (facts,) = gather_each(listed_models([model], session.settings), to_run=True)
    return facts


def _no_model(session: Session, needs: Requirements) -> StokerError:
    from launcher.stores.table import list_local_models

    local = [reference.text for reference in list_local_models(session.settings.home, session.settings.hub)]
    fix = f"Name a model: serve {needs.command} MODEL."
    fix += f" These are on this machine: {some_of(local)}." if local else " For example, Qwen/Qwen3-8B."
    return StokerError("server-not-found", "No server has a model, and no model is named.", fix)


def _join(session: Session, offer: Offer, needs: Requirements, stack: ExitStack) -> Offer:
    """Use a running server, and wait if it is still starting this model."""
    server, model = offer
    if server.on_demand and model.state != "ready":
        return on_demand.loaded(session, server, model.name, needs)
    stack.enter_context(temporary.joined(session, server))
    if model.state != "starting":
        return offer
    position = server.models.index(model)  # Its name may change until its files are read.
    with session.reporter.stage("wait", f"Waiting for {model.name} at {server.url}"):
        while model.state == "starting":
            session.pause(POLL_SECONDS)  # That server's own deadlines bound the wait.
            server = as_it_is_now(session.settings.home, server)
            if server.ended:
                message = f"The server of {model.name} has ended. {server.ended.error or ''}".strip()
                raise StokerError("server-not-found", message, f"See `serve logs {server.pid}`.")
            same = [each for each in server.models if each.name == model.name]
            model = same[0] if same else server.models[position]
    return Offer(server, model)


def _tried(session: Session, client: Client, needs: Requirements) -> Client:
    """Ask for one token, which loads the model, and proves the key and the tools. Then read its context."""
    if client.model is None:
        names = [entry["id"] for entry in client.models() if entry.get("task") in (None, "generate")]
        if len(names) != 1:
            message = f"{client.url} has {len(names)} models that generate: {some_of(names) or 'none'}."
            raise usage_error(message, "Choose one with --model.")
        client = replace(client, model=names[0])
    name = str(client.model)
    tools = {"tools": [A_TOOL]} if needs.calls_tools else {}
    patient = replace(client, timeout=session.settings.start_timeout)
    with session.reporter.stage("check", f"Trying {name}"):
        try:
            list(patient.stream_chat(messages=[{"role": "user", "content": "Hi"}], max_tokens=1, **tools))
        except Refusal as refusal:
            needs.check(name, calls_tools=refusal.param != "tools")
            raise
    contexts = {entry["id"]: entry.get("max_model_len") for entry in client.models()}
    listed_as = list(contexts) if len(contexts) == 1 else best_matches(name, contexts)
    context = (contexts[listed_as[0]] if listed_as else None) or session.settings.context
    if not context:
        raise usage_error(f"{client.url} does not tell the context of {name}.", "Give it with --context.")
    needs.check(name, context=context)
    return replace(client, context=context)
