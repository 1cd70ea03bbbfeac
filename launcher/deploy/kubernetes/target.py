"""What to deploy: the plans, and the choices that only a cluster has."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.config import Settings
from launcher.errors import usage_error
from launcher.files import digest
from launcher.planning.fit.shares import pool_of
from launcher.planning.plan import Plan
from launcher.planning.together import JointPlan
from launcher.stores.remote_store import RemoteStore
from launcher.stores.table import stores_of

Json = dict[str, Any]

PROMETHEUS = "http://prometheus-operated.monitoring.svc:9090"  # where the operator's usual install answers
LONGEST_NAME = 45  # controllers add suffixes, and a label ends at 63
# A mount there would hide the pod's own files.
SYSTEM_FOLDERS = ("/", "/cache", "/etc", "/opt", "/tmp", "/usr")
OBJECT_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
LABEL = re.compile(
    r"([a-z0-9.-]+/)?[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?=([A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?)?", re.A
)


@dataclass(frozen=True)
class Target:
    joint: JointPlan
    settings: Settings  # of the whole server
    image: str
    replicas: int = 1
    namespace: str | None = None
    node_selector: Mapping[str, str] = field(default_factory=dict)
    cache_claim: str | None = None
    model_claim: str | None = None
    secret: str | None = None
    service_account: str | None = None
    max_replicas: int | None = None  # with an autoscaler
    prometheus: str = PROMETHEUS
    monitoring: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w][\w./:@-]*", self.image, re.A):
            raise usage_error(f"{self.image!r} is not an image's name.", "Write it like my-team/stoker:1.")
        for name in filter(
            None, (self.namespace, self.cache_claim, self.model_claim, self.secret, self.service_account)
        ):
            if not OBJECT_NAME.fullmatch(name):
                fix = "Use lower-case letters, digits and dashes."
                raise usage_error(f"{name!r} is not a Kubernetes name.", fix)
        if self.max_replicas is not None and not 0 < self.replicas < self.max_replicas:
            message = f"--replicas is {self.replicas}, and --max-replicas is {self.max_replicas}."
            fix = "Scale from 1 or more to a larger number: with no pod, nothing is measured."
            raise usage_error(message, fix)
        if not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", self.prometheus):
            raise usage_error("--prometheus needs a URL without credentials.", f"Write it like {PROMETHEUS}.")

    @property
    def plans(self) -> tuple[Plan, ...]:
        return self.joint.plans

    @property
    def plan(self) -> Plan:
        """The plan that decides the kind of pod: the first on an accelerator, if there is one."""
        return min(self.plans, key=lambda plan: plan.setup.device.kind == "cpu")

    @property
    def accelerators(self) -> list[str]:
        """The memory pools of the accelerators in use, in the order in which the pod numbers them."""
        used = {pool_of(device) for plan in self.plans for device in plan.setup.devices}
        return [pool for pool in map(pool_of, self.joint.machine.accelerators) if pool in used]

    @property
    def name(self) -> str:
        """A DNS label for any model id."""
        last = self.plans[0].name.rpartition("/")[2]
        name = re.sub(r"[^a-z0-9]+", "-", last.lower()).strip("-")
        if not name[:1].isalpha():
            name = f"model-{name}".rstrip("-")
        if len(name) <= LONGEST_NAME and last.isascii():
            return name
        return f"{name[: LONGEST_NAME - 7].rstrip('-')}-{digest(self.plans[0].name)[:6]}"

    @property
    def spans_nodes(self) -> bool:
        return self.plan.setup.nodes > 1

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.replicas

    @property
    def service_name(self) -> str:
        """The Service's name. A LeaderWorkerSet's controller takes the plain name for its own."""
        return f"{self.name}-api" if self.spans_nodes else self.name

    @property
    def download_bytes(self) -> int:
        """What a pod with an empty cache downloads."""
        models = [part.model for plan in self.plans for part in plan.parts]
        return sum(model.weights.stored_bytes for model in models if model.origins[-1].snapshot)

    @property
    def stores(self) -> list[RemoteStore]:
        """Those that the pod may download from."""
        return stores_of(
            origin for plan in self.plans for part in plan.parts for origin in part.model.origins
        )

    @property
    def store_variables(self) -> dict[str, str]:
        """What leads the pod to the same servers as this shell. A value may hold a login."""
        has_identity = self.service_account is not None
        return {
            name: value for store in self.stores for name, value in store.pod_variables(has_identity).items()
        }

    @property
    def local_folders(self) -> list[Path]:
        return [origin.folder for plan in self.plans for origin in plan.model.origins if not origin.snapshot]

    @property
    def claimed_folder(self) -> str | None:
        """Where --model-claim is mounted: the folder that holds all the models that are not downloaded."""
        if not self.local_folders:
            return None
        root = os.path.commonpath(self.local_folders)
        if root in SYSTEM_FOLDERS:
            message = f"--model-claim is mounted at one folder, and these models have only {root} in common."
            raise usage_error(message, "Put them side by side, in a folder such as /models.")
        return root

    @property
    def secret_name(self) -> str:
        return self.secret or self.name

    @property
    def labels(self) -> dict[str, str]:
        return {"app.kubernetes.io/name": "stoker", "app.kubernetes.io/instance": self.name}

    def resource(self, api_version: str, kind: str, body: Json, name: str | None = None) -> Json:
        namespace = {"namespace": self.namespace} if self.namespace else {}
        metadata = {"name": name or self.name, **namespace, "labels": self.labels}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}

    def selector(self, plan: Plan | None = None, also: str | None = None) -> str:
        """A PromQL selector for the labels that a ServiceMonitor adds. With a plan, only for that model."""
        model = plan.name if plan and len(self.plans) > 1 else None
        labels = {"namespace": self.namespace, "service": self.service_name, "model": model}
        matchers = [
            f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in labels.items() if value
        ]
        return "{" + ",".join([*matchers, *filter(None, [also])]) + "}"


def parse_labels(pairs: list[str]) -> dict[str, str]:
    for pair in pairs:
        if not LABEL.fullmatch(pair):
            fix = "Write it like nvidia.com/gpu.product=NVIDIA-L4."
            raise usage_error(f"{pair!r} is not a node's label.", fix)
    return {key: value for key, _, value in (pair.partition("=") for pair in pairs)}
