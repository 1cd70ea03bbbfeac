"""serve launch"""

import shutil
from dataclasses import replace
from typing import Annotated

import typer

from launcher.cli.agents.table import AGENTS
from launcher.cli.connect import CLIENT_SETTINGS, ModelOrServer, OneOfSeveral
from launcher.cli.options import Session, with_settings
from launcher.config import FLAGS, load_settings
from launcher.errors import StokerError, during, suggest, usage_error

NO_KEY = "none"


@with_settings(*CLIENT_SETTINGS)
@during("serve")
def launch(
    session: Session,
    agent_name: Annotated[str, typer.Argument(metavar="AGENT", help=f"One of: {', '.join(AGENTS)}.")],
    wanted: ModelOrServer = None,
    model: OneOfSeveral = None,
) -> None:
    """Run a coding agent on a model, starting a server if needed. Arguments after `--` are the agent's."""
    from launcher.cli.agents.agent import Endpoint
    from launcher.cli.agents.running import run_agent
    from launcher.cli.connect.connect import connected
    from launcher.cli.connect.requirements import Requirements

    agent = AGENTS.get(agent_name)
    if agent is None:
        raise usage_error(f"{agent_name} is not an agent that Stoker knows.", suggest(agent_name, AGENTS))
    program = shutil.which(agent_name)
    if program is None:
        message = f"{agent.title} is not installed: there is no {agent_name} on the PATH."
        raise StokerError("agent-not-installed", message, f"Run: {agent.install}")
    needs = Requirements(agent.title, f"launch {agent_name}", True, agent.least_context, agent.wanted_context)
    if not agent.uses_tools:  # That such a model cannot follow its edit formats is only a prediction.
        advice = f"{agent.title} sends no tools, so --force runs it anyway."
        needs = replace(needs, calls_tools=not session.settings.force, about_tools=advice)
    with connected(_without_engine_args(session), wanted, model, needs) as client:
        assert client.model is not None
        assert client.context is not None
        endpoint = Endpoint(
            client.url, client.key or NO_KEY, client.model, client.context, bool(client.takes_images)
        )
        session.reporter.fact(
            "Launch", f"{agent.title} on {client.model}, {client.context} tokens, at {client.url}"
        )
        code = run_agent(agent, program, endpoint, session.invocation.after_dashes, session.reporter)
    raise typer.Exit(code)


def _without_engine_args(session: Session) -> Session:
    """Other commands give what follows `--` to the engine."""
    flags = session.settings.given_flags(*FLAGS)
    file = session.settings.flags()["config"]
    invocation = replace(session.invocation, after_dashes=())
    return replace(session, settings=load_settings(flags, file), invocation=invocation)
