"""The router before the replicas."""

from launcher.deploy.kubernetes.target import Json, Target
from launcher.errors import usage_error


def router_objects(target: Target) -> list[Json]:
    raise usage_error(f"{target.router_name} cannot be printed yet.", "Leave out --router.")
