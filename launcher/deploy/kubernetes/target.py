"""What to deploy: the plans, and the choices that only a cluster has."""

import json
import re
from dataclasses import dataclass
from typing import Any

from launcher.config import Settings
from launcher.config.kubernetes import LONGEST_NAME, KubernetesOptions
from launcher.files import digest
from launcher.planning.fit.shares import pool_of
from launcher.planning.plan import Plan
from launcher.planning.together import JointPlan

Json = dict[str, Any]


@dataclass(frozen=True)
class Target:
    joint: JointPlan
    settings: Settings  # of the whole server
    options: KubernetesOptions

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
        """The objects' name: a DNS label for any model id."""
        if self.options.deployment_name:
            return self.options.deployment_name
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
    def is_on_cpu(self) -> bool:
        return self.plan.setup.device.kind == "cpu"

    @property
    def most_replicas(self) -> int:
        return self.options.max_replicas or self.options.replicas

    @property
    def service_name(self) -> str:
        """The Service's name. A LeaderWorkerSet's controller takes the plain name for its own."""
        return f"{self.name}-api" if self.spans_nodes else self.name

    @property
    def most_pods(self) -> int:
        return self.most_replicas * self.plan.setup.nodes

    @property
    def parts(self) -> list[Plan]:
        """A plan for each model that must be on the pod's disk, drafts included."""
        return [part for plan in self.plans for part in plan.parts]

    @property
    def has_cache_claim(self) -> bool:
        return bool(self.options.cache_claim or self.options.prints_cache_claim)

    @property
    def secret_name(self) -> str:
        return self.options.secret or self.name

    @property
    def labels(self) -> dict[str, str]:
        return {"app.kubernetes.io/name": "stoker", "app.kubernetes.io/instance": self.name}

    @property
    def router_name(self) -> str:
        """The name of the router's objects. Its Service listens on the same port as the replicas'."""
        return f"{self.name}-router"

    @property
    def router_labels(self) -> dict[str, str]:
        """The labels of the router's pods, which no selector of the replicas matches."""
        return self.labels | {"app.kubernetes.io/name": "stoker-router"}

    def resource(self, api_version: str, kind: str, body: Json, name: str | None = None) -> Json:
        namespace = {"namespace": self.options.namespace} if self.options.namespace else {}
        metadata = {"name": name or self.name, **namespace, "labels": self.labels}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}

    def selector(self, plan: Plan | None = None, also: str | None = None) -> str:
        """A PromQL selector for the labels that a ServiceMonitor adds. With a plan, only for that model."""
        model = plan.name if plan and len(self.plans) > 1 else None
        labels = {"namespace": self.options.namespace, "service": self.service_name, "model": model}
        matchers = [
            f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in labels.items() if value
        ]
        return "{" + ",".join([*matchers, *filter(None, [also])]) + "}"
