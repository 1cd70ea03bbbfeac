"""What to deploy: the plan, and the choices that only a cluster has."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from launcher.errors import StokerError, usage_error
from launcher.files import digest
from launcher.planning.plan import Facts, Plan
from launcher.planning.planner import make_plan
from launcher.planning.precision import Compromise

LONGEST_NAME = 45  # controllers add suffixes, and a label ends at 63
MOST_NODES = 16
OBJECT_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
LABEL = re.compile(
    r"([a-z0-9.-]+/)?[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?=([A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?)?", re.A
)


@dataclass(frozen=True)
class Target:
    plan: Plan
    image: str
    replicas: int = 1
    namespace: str | None = None
    node_selector: Mapping[str, str] = field(default_factory=dict)
    cache_claim: str | None = None
    model_claim: str | None = None
    secret: str | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w][\w./:@-]*", self.image, re.A):
            raise usage_error(f"{self.image!r} is not an image's name.", "Write it like my-team/stoker:1.")
        for name in filter(None, (self.namespace, self.cache_claim, self.model_claim, self.secret)):
            if not OBJECT_NAME.fullmatch(name):
                raise usage_error(
                    f"{name!r} is not a Kubernetes name.", "Use lower-case letters, digits and dashes."
                )

    @property
    def name(self) -> str:
        """A DNS label for any model id."""
        last = self.plan.name.rpartition("/")[2]
        name = re.sub(r"[^a-z0-9]+", "-", last.lower()).strip("-")
        name = name if name[:1].isalpha() else f"model-{name}".rstrip("-")
        is_distinct = len(name) <= LONGEST_NAME and last.isascii()
        return name if is_distinct else f"{name[: LONGEST_NAME - 7].rstrip('-')}-{digest(self.plan.name)[:6]}"

    @property
    def secret_name(self) -> str:
        return self.secret or self.name

    @property
    def labels(self) -> dict[str, str]:
        return {"app.kubernetes.io/name": "stoker", "app.kubernetes.io/instance": self.name}


def parse_labels(pairs: list[str]) -> dict[str, str]:
    for pair in pairs:
        if not LABEL.fullmatch(pair):
            raise usage_error(
                f"{pair!r} is not a node's label.", "Write it like nvidia.com/gpu.product=NVIDIA-L4."
            )
    return {key: value for key, _, value in (pair.partition("=") for pair in pairs)}


def plan_for_cluster(facts: Facts) -> Plan:
    """A cluster has more nodes, and using them is better than giving up precision."""
    if facts.machine.os != "linux":
        raise usage_error(
            f"The profile {facts.machine.name} is not a Linux machine.", "`serve profiles` lists others."
        )
    try:
        single: Plan | StokerError = make_plan(facts)
    except StokerError as refusal:
        single = refusal

    def loses_precision(plan: Plan) -> bool:
        is_replaced = plan.model.origin.repo != facts.models[0].origin.repo
        return is_replaced or plan.compromise >= Compromise.EIGHT_BIT_CACHE

    is_too_small = (
        single.cause == "out-of-memory" if isinstance(single, StokerError) else loses_precision(single)
    )
    for nodes in range(2, MOST_NODES + 1) if is_too_small and facts.settings.nodes == 1 else ():
        try:
            spread = make_plan(facts.with_settings(nodes=nodes))
        except StokerError:
            continue
        if not loses_precision(spread):
            return spread
    if isinstance(single, StokerError):
        raise single
    return single
