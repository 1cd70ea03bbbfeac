"""The daemon's config file. Ours is an edited copy of the installed one, since keys differ by release."""

import json
from pathlib import Path
from typing import Any

from launcher.backend import Job, Setup, Site, StokerError, decode, slug, write_atomically

from . import staging

BLOCK_TOKENS = 128
REINSTALL = "Restore that file from MindIE's package."


def read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(decode(path.read_bytes())))
    except (OSError, ValueError, TypeError) as error:
        message = f"MindIE's config {path} cannot be read: {error}."
        raise StokerError("engine-not-found", message, REINSTALL) from error


def write(path: Path, document: dict[str, Any]) -> None:
    write_atomically(path, json.dumps(document, indent=4), 0o640)  # The daemon refuses a wider mode.


def fill(document: dict[str, Any], job: Job, setup: Setup, site: Site, cache_gb: int) -> None:
    server, backend, deploy, weights, schedule = _sections(document)
    count = len(setup.devices)
    batch = setup.concurrency
    server |= {"ipAddress": "127.0.0.1", "port": site.port, "httpsEnabled": False}
    # No management route checks a token, so they stay on our private port, where the gateway hides them.
    _where_present(server, managementIpAddress="127.0.0.1", managementPort=site.port, metricsPort=site.port)
    _where_present(server, interCommTLSEnabled=False, allowAllZeroIpListening=False)
    backend["npuDeviceIds"] = [list(range(count))]  # ASCEND_RT_VISIBLE_DEVICES renumbers them from 0.
    _where_present(backend, interNodeTLSEnabled=False, multiNodesInferEnabled=False, modelInstanceNumber=1)
    deploy["maxSeqLen"] = setup.context
    off = type(deploy.get("truncation", 0))(0)  # False or 0, by release
    _where_present(deploy, maxInputTokenLen=setup.context - 1, truncation=off)
    weights |= {"modelName": slug(site.name), "worldSize": count, "npuMemSize": cache_gb}
    weights["modelWeightPath"] = str(staging.folder_for(site) / staging.MODEL)
    _where_present(weights, trustRemoteCode=job.settings.trust_remote_code)
    if site.has_several_key_names:
        _where_present(schedule, enablePrefixCache=False)
        if "prefix_cache" in str(weights.get("plugin_params")):  # It may go with other plugins' settings.
            del weights["plugin_params"]
    schedule |= {
        "maxIterTimes": setup.context,  # The stock 512 cuts every reply short, and says nothing.
        "maxPrefillTokens": setup.context,
        "maxBatchSize": batch,
        "maxPrefillBatchSize": min(batch, schedule.get("maxPrefillBatchSize", batch)),
        "maxPreemptCount": min(batch, schedule.get("maxPreemptCount", 0)),
    }


def _sections(document: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    try:
        if "OtherParam" in document:
            deploy = document["ModelDeployParam"]
            server = document["OtherParam"]["ServeParam"]
            return server, deploy, deploy, deploy["ModelParam"][0], document["ScheduleParam"]
        backend = document["BackendConfig"]
        deploy = backend["ModelDeployConfig"]
        return document["ServerConfig"], backend, deploy, deploy["ModelConfig"][0], backend["ScheduleConfig"]
    except (LookupError, TypeError) as error:
        message = f"MindIE's installed config has no {error}."
        raise StokerError("engine-not-found", message, REINSTALL) from error


def _where_present(section: dict[str, Any], **values: object) -> None:
    section |= {key: value for key, value in values.items() if key in section}
