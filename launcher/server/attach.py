"""Serving an engine that somebody else started, such as another container of the pod."""

import os
from collections.abc import Mapping
from urllib.parse import urlsplit

from launcher.backend import Api
from launcher.causes import ExitCode
from launcher.errors import StokerError, during, suggest, usage_error
from launcher.flags import flag_of
from launcher.gateway.model_card import ModelCard
from launcher.gateway.proxy import EngineProxy
from launcher.gateway.upstream import Upstream
from launcher.models.answer_rules import AnswerRules
from launcher.models.presets import Presets
from launcher.server import readiness
from launcher.server.runner import ModelRunner, Ready, ServerContext
from launcher.server.sanity import generation as sanity
from launcher.stores.table import folder_on_disk
from launcher.workspace import Workspace

KEY_VARIABLE = "STOKER_ENGINE_KEY"
MISSED_CHECKS = 3
FOR_OUR_OWN_ENGINES = ("draft", "base", "chat_template", "idle_unload")
TOKENIZER = "tokenizer.json"
# An engine that has not said what it is might ignore a constraint.
UNKNOWN_API = Api(extensions=frozenset({"chat_template_kwargs"}), reads_named_tool=False)


class Attachment(ModelRunner):
    """Runs a model on an attached engine. We cannot watch it, so --start-timeout is the only deadline."""

    def __init__(self, model: str, proxy: EngineProxy, server: ServerContext, workspace: Workspace) -> None:
        super().__init__(model, proxy, server, workspace)
        settings = workspace.settings
        backend = settings.backend
        if backend and backend not in proxy.apis:
            raise usage_error(f"There is no engine called {backend}.", suggest(backend, proxy.apis))
        for key in FOR_OUR_OWN_ENGINES:
            if getattr(settings, key):
                flag = flag_of(key)
                message = f"{flag} is for an engine that Stoker starts, and --attach names one that runs."
                raise usage_error(message, f"Set that engine up yourself, and leave out {flag}.")
        proxy.is_pinned = True
        proxy.task = settings.task or "generate"
        self._expected = Upstream(
            _checked_url(settings.attach or ""),
            os.environ.get(KEY_VARIABLE, ""),
            "/v1/models",
            proxy.name,
            backend or "the engine",
            proxy.apis[backend] if backend else UNKNOWN_API,
            context=settings.context,
            tokenizer=folder_on_disk(model, settings.home, settings.hub) / TOKENIZER,
            task=proxy.task,
            rules=AnswerRules(presets=Presets().with_settings(settings, proxy.task)),
        )

    def run(self) -> None:
        settings = self.workspace.settings
        while True:
            apis = {} if settings.backend else self.proxy.apis
            upstream, doubt = _await_ready(
                self._expected, apis, self.workspace, was_ready=bool(self.last_start)
            )
            if doubt and settings.strict:
                raise doubt
            described = {"backend": upstream.backend, "context": upstream.context, "task": upstream.task}
            described |= {
                "concurrency": settings.asked_concurrency or 0,
                "cache_tokens": settings.cache_tokens or 0,
            }
            self.proxy.card = ModelCard.of_attached(upstream)
            self._open(Ready(None, None, doubt), upstream, described)
            failure = f"{upstream.url} {self._watch(upstream)}."
            self._close(failure)
            self.workspace.reporter.warn(failure)

    def _watch(self, upstream: Upstream) -> str:
        """Returns how the engine failed."""
        traffic = self.proxy.traffic
        liveness = self._liveness()
        missed = 0
        while missed < MISSED_CHECKS:
            answers = traffic.answers
            self.workspace.pause(1)
            is_healthy = readiness.is_healthy(upstream, 10)
            if liveness.is_broken(is_healthy):
                return "answers only errors"
            missed = 0 if is_healthy or traffic.answers != answers else missed + 1
        return "stopped answering"


@during("start")
def _await_ready(
    upstream: Upstream, apis: Mapping[str, Api], workspace: Workspace, was_ready: bool
) -> tuple[Upstream, StokerError | None]:
    """Wait until the engine passes the sanity check. If it `was_ready`, a failure is waited out too."""
    limit = workspace.settings.start_timeout
    with workspace.reporter.stage("start", f"Waiting for the engine at {upstream.url}") as stage:
        while True:
            found = readiness.identify(upstream, apis)
            try:
                if found:
                    doubts = sanity.find_doubts(found, max(1, limit - stage.elapsed), needs_chat=False)
                    break
            except sanity.NotSane as failure:
                if not was_ready:
                    message = f"The engine at {upstream.url} gave no sane answer: {failure}"
                    fix = "Check the engine's own log."
                    raise StokerError(failure.cause, message, fix, ExitCode.ENGINE_FAILED) from None
                workspace.pause(1)
            if stage.elapsed > limit:
                message = f"Nothing answered at {upstream.url} in {limit:g} s."
                fix = f"Check the engine's own log, and set {KEY_VARIABLE} if it needs a key."
                raise StokerError("start-timeout", message, fix)
            workspace.pause(0.25)
    message = f"The engine at {upstream.url} runs, but it may write nonsense."
    return found, sanity.doubtful(message, doubts) if doubts else None


def _checked_url(text: str) -> str:
    try:
        url = urlsplit(text)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and not url.username:
            return text.rstrip("/").removesuffix("/v1")
    except ValueError:
        pass
    raise usage_error("--attach needs a URL without credentials.", "Write it like http://127.0.0.1:8080.")
