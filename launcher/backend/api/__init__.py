"""How a backend describes its engine's HTTP routes, and adds stages to the gateway's request pipeline."""

from launcher.backend.api.description import ALL_SAMPLING, EXTENSIONS, Api, EngineLoad, SeparatesCaches
from launcher.backend.api.events import (
    Delta,
    Event,
    Events,
    RawText,
    Usage,
    edit_deltas,
    expand,
    join_deltas,
    parsed,
)
from launcher.backend.api.http_error import HttpError, refusing_messages
from launcher.backend.api.pooling_api import BATCH_INPUTS, Batcher, PoolingApi, TokenLayout
from launcher.backend.api.request import PREFILL, Json, Request
from launcher.backend.api.stages import BackendStage, RunningEngine, Stage, TrimStopText
from launcher.backend.api.token_routes import Ask, TokenRoutes

__all__ = [
    "ALL_SAMPLING",
    "BATCH_INPUTS",
    "EXTENSIONS",
    "PREFILL",
    "Api",
    "Ask",
    "BackendStage",
    "Batcher",
    "Delta",
    "EngineLoad",
    "Event",
    "Events",
    "HttpError",
    "Json",
    "PoolingApi",
    "RawText",
    "Request",
    "RunningEngine",
    "SeparatesCaches",
    "Stage",
    "TokenLayout",
    "TokenRoutes",
    "TrimStopText",
    "Usage",
    "edit_deltas",
    "expand",
    "join_deltas",
    "parsed",
    "refusing_messages",
]
