"""Lets a server's engine load while the gateway is still being imported.

That is done only if nothing has changed since a sound start, so that there is nothing to download, install
or repair first. The start proper then takes the engine over, and checks it as it would any other.
"""

import atexit
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from launcher.backend import Environment
from launcher.config.api_keys import names_of
from launcher.errors import StokerError
from launcher.facts import sound_starts
from launcher.planning.plan import Facts, Plan
from launcher.planning.planner import make_plan
from launcher.server.engine import EngineProcess, launched_engine
from launcher.server.sanity.conditions import conditions_of
from launcher.workspace import Workspace


@dataclass(frozen=True)
class _HeadStart:
    engine: EngineProcess
    conditions: str
    resources: ExitStack


_untaken: dict[int, _HeadStart] = {}  # by the id of the model's workspace


def begin(gathering: Future[list[Facts]], workspaces: Sequence[Workspace]) -> None:
    """Launch the engine of a server's only model. Several models must first share the machine."""
    if len(workspaces) != 1:
        return
    (facts,) = gathering.result()
    (workspace,) = workspaces
    key_file = workspace.settings.api_key_file
    if key_file and not key_file.is_file():  # A pipe can be read only once, by the gateway.
        return
    models = chain(facts.models, *facts.published)
    if not any(sound_starts.has_started(facts.settings.home, model) for model in models):
        return
    with suppress(StokerError, OSError), ExitStack() as resources:  # The start proper reports any failure.
        plan = make_plan(facts)
        conditions = conditions_of(plan)
        if sound_starts.recall_answer(plan, conditions):
            environment = plan.environment or Environment(Path())
            key_names = names_of(workspace.settings.api_keys())
            engine = resources.enter_context(launched_engine(plan, environment, workspace, key_names))
            _untaken[id(workspace)] = _HeadStart(engine, conditions, resources.pop_all())


@contextmanager
def taken_or_launched(
    plan: Plan, environment: Environment, workspace: Workspace, key_names: tuple[str, ...]
) -> Iterator[EngineProcess]:
    """The engine that has had a head start, if the plan is still the same; or else a new one."""
    if early := _untaken.pop(id(workspace), None):
        with early.resources:
            is_same_plan = early.engine.plan.setup == plan.setup and early.conditions == conditions_of(plan)
            if is_same_plan and early.engine.site.key_names == key_names:
                early.engine.plan = plan  # It lists the changes that were found on the disk.
                yield early.engine
                return
    with launched_engine(plan, environment, workspace, key_names) as engine:
        yield engine


@atexit.register
def _end_untaken() -> None:
    """The server may end before its start proper, as when its port is in use."""
    while _untaken:
        _untaken.popitem()[1].resources.close()
