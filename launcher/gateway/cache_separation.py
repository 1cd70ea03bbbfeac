"""Keeps the prompts that one key name has cached from the requests of another."""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from launcher.backend.api import Api, Events, Json, Request, Stage
from launcher.gateway.caller import current_caller
from launcher.gateway.upstream import Upstream
from launcher.report import Reporter


def salted(fields: Mapping[str, Any], api: Api) -> Json:
    """The fields with a `cache_salt` for the caller's name. A client's own salt divides that part further."""
    name = current_caller().key_name
    if not name or not api.is_known_to_have("cache_salt"):
        return dict(fields)
    both = json.dumps([name, fields.get("cache_salt")])
    return {**fields, "cache_salt": hashlib.sha256(both.encode()).hexdigest()}


class CacheSeparation:
    """Knows whether one start of an engine keeps apart the key names that may have used it."""

    def __init__(self, upstream: Upstream, reporter: Reporter) -> None:
        self._upstream = upstream
        self._reporter = reporter
        self._names = set(upstream.key_names)
        self._has_warned = False

    @property
    def is_mixed(self) -> bool:
        """Whether several names may have prompts in one cache."""
        ability = self._upstream.api.separates_caches
        was_told = ability == "if told" and len(self._upstream.key_names) > 1
        return len(self._names) > 1 and ability != "always" and not was_told

    @property
    def needs_restart(self) -> bool:
        is_ours = bool(self._upstream.key_names)
        return self.is_mixed and is_ours and self._upstream.api.separates_caches == "if told"

    def note_names(self, names: Collection[str]) -> None:
        """Call this before any request of these names is sent."""
        self._names.update(names)
        if self.is_mixed and not self._has_warned:
            self._has_warned = True
            self._reporter.warn(self._warning())

    def wrap(self, inner: Stage) -> Stage:
        """The pipeline's stage, which tells the engine and the backend's stages whose request it is."""
        api = self._upstream.api

        def stage(request: Request) -> Events:
            fields = salted(request.fields, api)
            if self.is_mixed and self._can_refuse_reuse:
                fields["cache_prompt"] = False
            return inner(replace(request, fields=fields, key_name=current_caller().key_name))

        return stage

    @property
    def _can_refuse_reuse(self) -> bool:
        return self._upstream.task == "generate" and "cache_prompt" in (self._upstream.api.extensions or ())

    def _warning(self) -> str:
        upstream = self._upstream
        effect = "one key can detect another's prompts"
        if self._can_refuse_reuse:
            effect = "no prompt is reused"
        if self.needs_restart:
            return (
                f"The keys have a new name, so {upstream.backend} will be restarted once it is idle, "
                f"to keep their caches apart. Until then {effect}."
            )
        return (
            f"The keys have several names, and Stoker cannot divide the prefix cache of {upstream.backend} "
            f"as it was started. If it has one, {effect}."
        )
