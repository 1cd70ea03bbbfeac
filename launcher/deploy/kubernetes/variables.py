"""The environment of a pod's containers. A credential is only ever a reference to the Secret."""

import os
import re

from launcher.credentials import SIGNED_QUERY, has_login
from launcher.deploy.kubernetes.model_places import pod_uses_network, stores
from launcher.deploy.kubernetes.target import Json, Target
from launcher.stores import proxies
from launcher.stores.model_store import AccessToken, given_variables

LOOPBACK = re.compile(r"(^|[/@])(localhost|127(\.\d+){3}|\[::1\])([:/]|$)")
IN_THE_CLUSTER = ("localhost", "127.0.0.1", ".svc", ".cluster.local")
# Where the clouds hand a pod its workload identity.
IDENTITY_HOSTS = ("169.254.169.254", "169.254.170.23", "metadata.google.internal")


def store_variables(target: Target) -> dict[str, str]:
    """What leads the pod to the same servers as this shell. A value may hold a credential."""
    has_identity = target.options.service_account is not None
    return {
        name: value for store in stores(target) for name, value in store.pod_variables(has_identity).items()
    }


def shell_proxies(target: Target) -> dict[str, str]:
    """This shell's proxies, if the pod uses the network. Lower case wins, as it does in the libraries."""
    found: dict[str, str] = {}
    for name in proxies.VARIABLES if pod_uses_network(target) else ():
        found |= given_variables(name) or given_variables(name.upper())
    return found


def proxy_variables(target: Target) -> dict[str, str]:
    """The proxies that a pod can reach, and the hosts that it must reach without them."""
    reachable = {name: value for name, value in shell_proxies(target).items() if not LOOPBACK.search(value)}
    if not reachable:
        return {}
    given = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    hosts = [*map(str.strip, given.split(",")), *IN_THE_CLUSTER]
    if target.options.service_account:
        hosts += IDENTITY_HOSTS
    return reachable | {"NO_PROXY": ",".join(dict.fromkeys(filter(None, hosts)))}


def _holds_credential(value: str) -> bool:
    return has_login(value) or bool(SIGNED_QUERY.search(value))


def secret_tokens(target: Target) -> list[AccessToken]:
    """The credentials that the pod takes from the Secret. An endpoint or a proxy with a login is one."""
    tokens = [token for store in stores(target) for token in store.tokens]
    carried = store_variables(target) | proxy_variables(target)
    return tokens + [AccessToken.held_by(name) for name, value in carried.items() if _holds_credential(value)]


def environment(target: Target, uses_network: bool) -> list[Json]:
    """A container's `env`. Only one that uses the network gets the credentials and the proxies."""
    plain = store_variables(target)
    variables: list[Json] = []
    if uses_network:
        plain |= proxy_variables(target)
        for token in secret_tokens(target):
            reference = {"name": target.secret_name, "key": token.key, "optional": True}
            variables.append({"name": token.variables[0], "valueFrom": {"secretKeyRef": reference}})
    return variables + as_env({name: value for name, value in plain.items() if not _holds_credential(value)})


def as_env(variables: dict[str, str]) -> list[Json]:
    return [{"name": name, "value": literal(value)} for name, value in variables.items()]


def environment_sources(target: Target) -> list[Json]:
    """A container's `envFrom`."""
    fields = {"secret": "secretRef", "configmap": "configMapRef"}
    sources = (source.split("/") for source in target.options.env_from)
    return [{fields[kind]: {"name": name}} for kind, name in sources]


def literal(text: str) -> str:
    """Escape $ in an argument or value. Kubernetes replaces $(NAME) with a variable, even a secret one."""
    return text.replace("$", "$$")
