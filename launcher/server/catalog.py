"""Changes which models a running server has. Its methods block, and any thread may call them."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from launcher.backend.api import HttpError
from launcher.config import Settings
from launcher.config.model_list import ListedModel, added_model, require_distinct
from launcher.errors import StokerError, during, some_of, usage_error
from launcher.facts.gather import gather_with_own_settings
from launcher.gateway.proxy import EngineProxy
from launcher.model_names import best_matches
from launcher.models.formats.gguf_tags import tags_in_names
from launcher.planning.plan import Plan
from launcher.provisioning.provisioner import Provisioner
from launcher.provisioning.removal import remove_model
from launcher.server.cards import card_of
from launcher.server.engine_runner import EngineRunner
from launcher.server.manager import ModelManager
from launcher.server.on_demand import OnDemandRunner
from launcher.server.runner import ModelRunner
from launcher.stores.model_store import Reference
from launcher.stores.table import list_local_models
from launcher.workspace import Workspace

MISTAKES_IN_THE_COMMAND = ("usage", "model-not-found")


class Catalog:
    def __init__(
        self, manager: ModelManager, settings: Settings, workspace_for: Callable[[ListedModel], Workspace]
    ) -> None:
        self.settings = settings
        self._manager = manager
        self._workspace_for = workspace_for
        self._discovered: dict[tuple[str, str | None], OnDemandRunner] = {}  # by reference and revision
        self._listing = threading.RLock()

    @property
    def on_demand_runners(self) -> list[OnDemandRunner]:
        return [runner for runner in self._manager.runners if isinstance(runner, OnDemandRunner)]

    def add_listed(self, listed: Sequence[ListedModel]) -> None:
        """Download and list the models that the command names. One that cannot run does not stop the rest."""
        failures = 0
        for each in listed:
            workspace = self._workspace_for(each)
            try:
                plan = self._provide(each, workspace)
            except StokerError as error:
                failures += 1
                if error.cause in MISTAKES_IN_THE_COMMAND or failures == len(listed):
                    raise
                workspace.reporter.warn(f"{error.message}\nOnly its own requests will fail. {error.fix}")
                name = _likely_name(each)
                require_distinct([name, *self._names()])
                self._add(name, each)
            else:
                require_distinct([plan.name, *self._names()])
                self._add(plan.name, each).note_provided(plan)

    def discover(self) -> None:
        """List the models that have come to this machine, and unlist those that have gone."""
        if not self.settings.on_demand:
            return
        with self._listing:
            found = {(reference.text, reference.revision): reference for reference in self._on_this_machine()}
            for key, runner in list(self._discovered.items()):
                if key not in found and not (runner.proxy.is_loaded or runner.proxy.traffic.in_flight):
                    self._manager.remove(self._discovered.pop(key))
            taken = set(self._names())
            named = taken - {runner.proxy.name for runner in self._discovered.values()}
            for key, reference in found.items():
                if key in self._discovered:
                    continue
                listed = self._unasked(reference.text)
                name = listed.settings.name or reference.name
                if name in named:
                    continue
                if name in taken:  # Two stores have a model of this name.
                    name = reference.text
                if reference.revision and not listed.settings.revision:
                    listed = listed.with_flags(revision=reference.revision)
                if name not in taken:
                    taken.add(name)
                    self._discovered[key] = self._add(name, listed)

    def describe(self, runners: Sequence[OnDemandRunner]) -> None:
        """Give these models their cards. The server's record, which lists every model, is written once."""
        described = [runner for runner in runners if runner.describe()]
        if described:
            described[0].server.on_change()

    def load(self, model: str, flags: Mapping[str, Any], watch: Callable[[Workspace], None]) -> ModelRunner:
        """Add a model unless the server has it, download it, and wait until it has answered.

        `watch` is given each workspace in which that happens, to show its stages.
        """
        self.discover()
        runner = self._called(flags.get("name") or model)
        if runner is None:
            runner = self._add_new(added_model(model, self.settings).with_flags(**flags), watch)
        elif isinstance(runner, OnDemandRunner):
            self._change(runner, model, flags, watch)
        elif flags:
            message = f"{runner.proxy.name} keeps the settings that the server was started with."
            raise usage_error(message, "Leave out the options, or add it a second time with another --name.")
        watch(replace(runner.workspace, cancelled=threading.Event()))
        try:
            self._manager.gateway.submit(_loaded(runner.proxy)).result()
        except HttpError as error:
            failure = runner.failure if isinstance(runner, OnDemandRunner) else None
            raise failure or StokerError("engine-failed", error.message, "See `serve logs`.") from None
        return runner

    def unload(self, model: str) -> ModelRunner:
        """Free a model's memory, once its running requests have ended. It stays listed."""
        runner = self._called(model)
        if runner is None:
            fix = f"Name one of those that it has: {some_of(self._names()) or 'none'}."
            raise StokerError("model-not-found", f"The server has no model called {model}.", fix)
        if not isinstance(runner, EngineRunner):
            raise usage_error(f"{runner.proxy.name} is attached.", "Stop its engine yourself.")
        runner.unload()
        return runner

    def pull(self, model: str, watch: Callable[[Workspace], None]) -> None:
        """Download a model for a client, and list it. No engine is installed for that."""
        listed = self._unasked(model).with_flags(no_install=True)
        plan = self._provide(listed, self._watched(listed, watch))
        with self._listing:
            self.discover()
            name = self._name_for(plan)
            if name not in self._names():
                self._add(name, listed)
            for runner in self.on_demand_runners:
                if runner.proxy.name == name and not runner.proxy.is_loaded:
                    runner.note_provided(plan)

    def delete(self, proxy: EngineProxy) -> None:
        """Unload a model, remove our files of it, and unlist it."""
        runner = next((each for each in self.on_demand_runners if each.proxy is proxy), None)
        if runner is None or runner.is_pinned:
            message = f"The server was told to keep {proxy.name}."
            raise StokerError("model-in-use", message, "Stop the server, and run `serve rm`.")
        runner.unload()
        remove_model(runner.listed.model, self._workspace_for(runner.listed))
        with self._listing:
            self._discovered = {key: each for key, each in self._discovered.items() if each is not runner}
            self._manager.remove(runner)

    def _add_new(self, listed: ListedModel, watch: Callable[[Workspace], None]) -> ModelRunner:
        plan = self._provide(listed, self._watched(listed, watch))
        with self._listing:
            self.discover()
            name = self._name_for(plan)
            keys = [key for key, runner in self._discovered.items() if runner.proxy.name == name]
            if keys:
                runner = self._discovered[keys[0]]
                runner.use_settings(listed)
                if listed.settings.revision:  # No other revision may take its place.
                    del self._discovered[keys[0]]
            elif name in self._names():
                message = f"The server has another model called {name}."
                raise usage_error(message, "Give this one a --name.")
            else:
                runner = self._add(name, listed)
        runner.unload()  # A request may have loaded it with other settings.
        runner.note_provided(plan)
        return runner

    def _change(
        self, runner: OnDemandRunner, model: str, flags: Mapping[str, Any], watch: Callable[[Workspace], None]
    ) -> None:
        if "name" in flags and not best_matches(model, [runner.listed.model]):
            raise usage_error(
                f"The server has another model called {flags['name']}.", "Choose another --name."
            )
        listed = runner.listed.with_flags(**flags)
        changes = {
            key for key in flags if getattr(listed.settings, key) != getattr(runner.listed.settings, key)
        }
        needs_reload = bool(changes - {"pin", "idle_unload", "name"}) or runner.have_files_changed()
        plan = None
        if needs_reload or not runner.proxy.is_loaded:
            provided = listed if "quantize" in changes else _with_its_file(listed, runner)
            plan = self._provide(provided, self._watched(listed, watch))
        if changes or needs_reload or runner.failure:
            runner.use_settings(listed)
        if plan:
            runner.note_provided(plan)
        if needs_reload:
            runner.unload()

    def _provide(self, listed: ListedModel, workspace: Workspace) -> Plan:
        """Download and prepare a model, and install its engine."""
        with ExitStack() as held, during("plan"):
            facts = gather_with_own_settings(listed)
            machine = self._manager.ledger.machine_for(facts.name, facts.machine)
            provisioner = Provisioner(replace(facts, machine=machine), workspace, held)
            return provisioner.prepare(provisioner.plan_and_announce(), with_engine=True)

    def _watched(self, listed: ListedModel, watch: Callable[[Workspace], None]) -> Workspace:
        workspace = self._workspace_for(listed)
        watch(workspace)
        return workspace

    def _on_this_machine(self) -> Iterator[Reference]:
        """The models of `serve list`. One with several GGUF files also comes once with each file's tag."""
        home = self.settings.home
        for reference in list_local_models(home, self.settings.hub):
            yield reference
            tags = tags_in_names(reference.store.weights_here(reference, home))
            if len(tags) > 1:
                for tag in tags:
                    yield replace(reference, text=f"{reference.text}:{tag}", name=f"{reference.name}:{tag}")

    def _name_for(self, plan: Plan) -> str:
        """The name of a new download, which may be one of a repository's several files."""
        tagged = f"{plan.name}:{card_of(plan).tag}"
        return tagged if tagged in self._names() else plan.name

    def _unasked(self, model: str) -> ListedModel:
        """A model that no command named. If a client may have pulled it, its code is not trusted."""
        return added_model(model, self.settings, distrusts=self.settings.allow_pull)

    def _add(self, name: str, listed: ListedModel) -> OnDemandRunner:
        return self._manager.add_on_demand(name, listed, self._workspace_for(listed))

    def _names(self) -> list[str]:
        return [runner.proxy.name for runner in self._manager.runners]

    def _called(self, asked: str) -> ModelRunner | None:
        """The model with this name, or the one that was added by this path."""
        runners = self._manager.runners
        if os.path.isabs(asked):
            return next((runner for runner in runners if os.path.abspath(runner.model) == asked), None)
        found = self._manager.gateway.router.called(asked)
        if len(found) > 1:
            names = some_of([proxy.name for proxy in found])
            raise usage_error(f"Several models are called {asked}.", f"Name one of them: {names}.")
        return next((runner for runner in runners if runner.proxy in found), None)


def _with_its_file(listed: ListedModel, runner: OnDemandRunner) -> ListedModel:
    """Name the GGUF file of a download. Left to choose, a plan might download another one."""
    runner.describe()
    card = runner.proxy.card
    snapshot = card.model.origin.snapshot if card and card.model else None
    return (
        replace(listed, model=f"{snapshot.address}:{card.tag}") if card and card.tag and snapshot else listed
    )


def _likely_name(listed: ListedModel) -> str:
    """For a model whose files cannot be read. Clients do not know a folder or a file by its path."""
    if listed.settings.name or not os.path.exists(listed.model):
        return listed.name
    return os.path.basename(os.path.abspath(listed.model)).removesuffix(".gguf")


async def _loaded(proxy: EngineProxy) -> None:
    with proxy.count_in_flight():
        async with proxy.answering():
            pass
