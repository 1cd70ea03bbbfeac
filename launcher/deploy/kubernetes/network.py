"""How requests reach the pods: the Service, the HTTPRoute, and the NetworkPolicies."""

from urllib.parse import urlsplit

from launcher.deploy.kubernetes.model_places import pod_uses_network
from launcher.deploy.kubernetes.pod_arguments import PORT
from launcher.deploy.kubernetes.target import Json, Target

ROUTER_STATUS_PORT = 8404  # its probes and metrics
DNS_PORTS = [{"protocol": "UDP", "port": 53}, {"protocol": "TCP", "port": 53}]


def service(target: Target) -> Json:
    leader = {"leaderworkerset.sigs.k8s.io/worker-index": "0"} if target.spans_nodes else {}
    ports = [{"name": "http", "port": PORT, "targetPort": "http"}]
    spec = {"selector": target.labels | leader, "ports": ports}
    return target.resource("v1", "Service", {"spec": spec}, target.service_name)


def _gateway(target: Target) -> Json:
    namespace, _, name = (target.options.gateway or "").rpartition("/")
    return {"namespace": namespace, "name": name} if namespace else {"name": name}


def http_route(target: Target) -> Json:
    backend = target.router_name if target.options.router else target.service_name
    rule = {
        "backendRefs": [{"name": backend, "port": PORT}],
        "timeouts": {"request": "0s"},  # None. A gateway's own default, such as 15 s, would cut a stream.
    }
    # It needs no key, and shows the keys' names. A rule without a backend makes the gateway answer 500.
    metrics = {"matches": [{"path": {"type": "PathPrefix", "value": "/metrics"}}]}
    spec: Json = {"parentRefs": [_gateway(target)]}
    if target.options.hostname:
        spec["hostnames"] = list(dict.fromkeys(target.options.hostname))
    spec["rules"] = [rule, metrics]
    return target.resource("gateway.networking.k8s.io/v1", "HTTPRoute", {"spec": spec})


def admitted_clients(target: Target) -> list[str]:
    """The other namespaces, and the ranges of addresses, that the NetworkPolicies admit."""
    options = target.options
    clients = [*options.allow_from, _gateway(target).get("namespace")]
    if options.monitoring or options.max_replicas:
        clients.append(_namespace_of(options.prometheus))
    return list(dict.fromkeys(filter(None, clients)))


def _namespace_of(url: str) -> str | None:
    """The namespace in an address such as http://SERVICE.NAMESPACE.svc."""
    labels = (urlsplit(url).hostname or "").split(".")
    return labels[1] if len(labels) == 2 or labels[2:3] == ["svc"] else None


def _peer(client: str) -> Json:
    if "/" in client:
        return {"ipBlock": {"cidr": client}}
    return {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": client}}}


def network_policies(target: Target) -> list[Json]:
    """The replicas' policy, and the router's. Probes need no rule: a node always reaches its own pods."""
    clients = [{"podSelector": {}}, *map(_peer, admitted_clients(target))]
    ingress: list[Json] = [{"from": clients, "ports": [{"protocol": "TCP", "port": PORT}]}]
    egress: list[Json] = [{"ports": DNS_PORTS}]
    if target.spans_nodes:  # The nodes of one model talk on ports that they choose.
        group = [{"podSelector": {"matchLabels": target.labels}}]
        ingress.append({"from": group})
        egress.append({"to": group})
    # A policy cannot name hosts, and a store's addresses are not known here.
    anywhere: list[Json] = [{}]
    policies = [
        _policy(target, target.name, target.labels, ingress, anywhere if pod_uses_network(target) else egress)
    ]
    if target.options.router:
        # Only the routers may reach the port on which they share their tables.
        public = [{"protocol": "TCP", "port": port} for port in (PORT, ROUTER_STATUS_PORT)]
        peers = [{"podSelector": {"matchLabels": target.router_labels}}]
        ingress = [{"from": clients, "ports": public}, {"from": peers}]
        policies.append(_policy(target, target.router_name, target.router_labels, ingress, anywhere))
    return policies


def _policy(target: Target, name: str, pods: dict[str, str], ingress: list[Json], egress: list[Json]) -> Json:
    spec = {
        "podSelector": {"matchLabels": pods},
        "policyTypes": ["Ingress", "Egress"],
        "ingress": ingress,
        "egress": egress,
    }
    return target.resource("networking.k8s.io/v1", "NetworkPolicy", {"spec": spec}, name)
