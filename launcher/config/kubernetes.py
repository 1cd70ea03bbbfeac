"""The options of `serve k8s`. Each is a flag, and a key of the settings file's [kubernetes] table."""

import ipaddress
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from launcher.config.records import AbsolutePath, MemorySize
from launcher.config.settings import Settings
from launcher.credentials import redact
from launcher.errors import usage_error
from launcher.validation import explain_invalid

PROMETHEUS = "http://prometheus-operated.monitoring.svc:9090"  # where the operator's usual install answers
LONGEST_NAME = 45  # controllers add suffixes, and a label ends at 63
# The settings for serving that a pod takes over. Its address and its key are the manifests' own.
SERVING_IN_A_POD = (
    "allow_origin",
    "allow_image_urls",
    "log_prompts",
    "no_auth",
    "idle_unload",
    "pin",
    "state_memory",
    "state_folder",
    "state_folder_size",
)

DNS_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
DNS_NAME = rf"(?=.{{1,253}}$){DNS_LABEL}(\.{DNS_LABEL})*"
OBJECT_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
LABEL_WORD = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
LABEL_KEY = rf"({OBJECT_NAME}/)?{LABEL_WORD}"
TAINT = rf"{LABEL_KEY}(=({LABEL_WORD})?)?(:(NoSchedule|PreferNoSchedule|NoExecute))?"


def _matching(pattern: str, rule: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.A):
            raise ValueError(rule)
        return text

    return AfterValidator(check)


def _as_list(value: object) -> object:
    """One value stands for a list of it, and a table for its KEY=VALUE pairs."""
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    return [value] if isinstance(value, str | int) else value


def _namespace_or_range(text: str) -> str:
    if re.fullmatch(DNS_LABEL, text):
        return text
    try:
        return str(ipaddress.ip_network(text))
    except ValueError:
        raise ValueError("Give a namespace, or a range of addresses such as 10.0.0.0/16") from None


def _folder_in_a_pod(text: str) -> str:
    if not text or not text.isprintable() or ".." in text.split("/"):
        raise ValueError("Give a folder such as llama/70b, without `..` and control characters")
    return text


Several = BeforeValidator(_as_list)
Name = Annotated[str, _matching(OBJECT_NAME, "A Kubernetes name has lower-case letters, digits and dashes")]
Namespace = Annotated[str, _matching(DNS_LABEL, "A namespace has lower-case letters, digits and dashes")]
WorkloadName = Annotated[
    str,
    _matching(
        rf"(?=[a-z])(?=.{{1,{LONGEST_NAME}}}$){DNS_LABEL}",
        f"Give at most {LONGEST_NAME} lower-case letters, digits and dashes, with a letter first",
    ),
]
Image = Annotated[str, _matching(r"\w[\w./:@-]*", "Write an image's name like my-team/stoker:1")]
Url = Annotated[str, _matching(r"https?://[^\s/@]+(/\S*)?", f"Give a URL without a login, like {PROMETHEUS}")]
Label = Annotated[
    str, _matching(rf"{LABEL_KEY}=({LABEL_WORD})?", "Write a label like nvidia.com/gpu.product=NVIDIA-L4")
]
Taint = Annotated[str, _matching(TAINT, "Write a taint as KEY[=VALUE][:EFFECT], like pool=llm:NoSchedule")]
Source = Annotated[
    str, _matching(rf"(secret|configmap)/{OBJECT_NAME}", "Write secret/NAME or configmap/NAME")
]
Gateway = Annotated[str, _matching(rf"({DNS_LABEL}/)?{OBJECT_NAME}", "Write NAME or NAMESPACE/NAME")]
Hostname = Annotated[
    str, _matching(rf"(?![\d.]+$)(\*\.)?{DNS_NAME}", "Give a name in lower case, like llm.example.com")
]
Client = Annotated[str, AfterValidator(_namespace_or_range)]
GroupId = Annotated[int, Field(ge=0, lt=2**31)]

WORKLOAD, POD, STORAGE, TRAFFIC, OUTPUT = "Workload", "Pod", "Storage", "Traffic", "Output"


def _option(default: object, heading: str, metavar: str | None, description: str, **limits: Any) -> Any:
    """A field that is also a flag, under this heading of --help. A switch has no metavar."""
    return Field(
        default, description=description, json_schema_extra={"heading": heading, "metavar": metavar}, **limits
    )


class KubernetesOptions(BaseModel):
    """The choices that only a cluster has."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    image: Image = _option("", WORKLOAD, "IMAGE", "Your image, built from Stoker's Dockerfile. Required.")
    engine_image: Image | None = _option(None, WORKLOAD, "IMAGE", "The image of an engine that has one.")
    namespace: Namespace | None = _option(None, WORKLOAD, "NAME", "Put the objects in this namespace.")
    deployment_name: WorkloadName | None = _option(
        None, WORKLOAD, "NAME", "The objects' name. Default: the model's, without its owner."
    )
    replicas: int = _option(1, WORKLOAD, "N", "Servers behind the Service.", ge=0, le=10_000)
    max_replicas: int | None = _option(
        None, WORKLOAD, "N", "Let KEDA scale from --replicas up to this.", le=10_000
    )
    prometheus: Url = _option(PROMETHEUS, WORKLOAD, "URL", "Where KEDA finds Prometheus, for --max-replicas.")
    monitoring: bool = _option(False, WORKLOAD, None, "Add a ServiceMonitor and alert rules.")
    surge: bool | None = _option(
        None, WORKLOAD, None, "Start a new pod before an old one stops. Default: only on CPUs."
    )

    cpus: float | None = _option(
        None, POD, "N", "The CPUs that a pod reserves. Default: by the profile.", ge=0.01, le=4096
    )
    node_selector: Annotated[tuple[Label, ...], Several] = _option(
        (), POD, "KEY=VALUE", "A label that nodes must have. Default: the card's."
    )
    toleration: Annotated[tuple[Taint, ...], Several] = _option(
        (), POD, "KEY[=VALUE][:EFFECT]", "A taint that nodes may have."
    )
    runtime_class: Name | None = _option(None, POD, "NAME", "The RuntimeClass, such as nvidia on k3s.")
    device_group: Annotated[tuple[GroupId, ...], Several] = _option(
        (), POD, "GID", "The node's group that may open the GPU, such as that of `render`."
    )
    pull_secret: Annotated[tuple[Name, ...], Several] = _option(
        (), POD, "NAME", "A Secret with the login of the image's registry."
    )
    service_account: Name | None = _option(
        None, POD, "NAME", "Run as this account, for a cloud's workload identity."
    )
    secret: Name | None = _option(None, POD, "NAME", "The Secret with api-key and the stores' credentials.")
    env_from: Annotated[tuple[Source, ...], Several] = _option(
        (), POD, "KIND/NAME", "Take variables from secret/NAME or configmap/NAME."
    )

    keep_cache: bool = _option(
        False, STORAGE, None, "Add a claim that keeps downloads and compiled kernels, sized by the plan."
    )
    storage_class: Name | None = _option(None, STORAGE, "NAME", "That claim's class. Implies --keep-cache.")
    cache_size: MemorySize | None = _option(None, STORAGE, "SIZE", "That claim's size. Implies --keep-cache.")
    cache_access: Literal["ReadWriteOnce", "ReadWriteMany"] | None = _option(
        None, STORAGE, "MODE", "That claim's access mode. Default: ReadWriteMany for several pods."
    )
    cache_claim: Name | None = _option(
        None, STORAGE, "NAME", "Keep the cache on this claim of yours. With --keep-cache, the new one's name."
    )
    model_claim: Name | None = _option(None, STORAGE, "NAME", "The claim that holds a model's folder.")
    model_path: Annotated[str, AfterValidator(_folder_in_a_pod)] | None = _option(
        None, STORAGE, "FOLDER", "Where the pod finds MODEL: on --model-claim, or else in the image."
    )

    router: bool = _option(False, TRAFFIC, None, "Add a router that keeps a conversation on one replica.")
    gateway: Gateway | None = _option(
        None, TRAFFIC, "[NAMESPACE/]NAME", "Add an HTTPRoute from this Gateway."
    )
    hostname: Annotated[tuple[Hostname, ...], Several] = _option(
        (), TRAFFIC, "HOST", "A host name of the HTTPRoute. Default: all of the Gateway's."
    )
    network_policy: bool = _option(
        False, TRAFFIC, None, "Add a NetworkPolicy that admits the namespace, the Gateway and Prometheus."
    )
    allow_from: Annotated[tuple[Client, ...], Several] = _option(
        (), TRAFFIC, "NAMESPACE|CIDR", "More clients that the NetworkPolicy admits."
    )

    patch: Annotated[tuple[AbsolutePath, ...], Several] = _option(
        (), OUTPUT, "FILE", "Apply the strategic merge patches or JSON patches in this file. Needs kubectl."
    )
    out: Path | None = _option(None, OUTPUT, "DIR", "Write a file for each object, and a kustomization.")

    @property
    def prints_cache_claim(self) -> bool:
        return bool(self.keep_cache or self.storage_class or self.cache_size or self.cache_access)


def load_kubernetes_options(flags: Mapping[str, Any], settings: Settings) -> KubernetesOptions:
    """Flags win over the [kubernetes] table, whose paths are relative to the settings file."""
    file = settings.file_in_use
    table = dict(settings.kubernetes)
    _validate(table, f"[kubernetes] of the settings file {file}")
    if file and "out" in table:
        table["out"] = _beside(file, table["out"])
    if file and "patch" in table:
        paths = [table["patch"]] if isinstance(table["patch"], str) else table["patch"]
        table["patch"] = [_beside(file, path) for path in paths]
    given = {name: value for name, value in flags.items() if value is not None}
    options = _validate(table | given, "the options")
    _refuse_contradictions(options)
    return options


def _beside(file: Path, path: str) -> Path:
    return file.parent / os.path.expanduser(path)


def _validate(values: Mapping[str, Any], where: str) -> KubernetesOptions:
    try:
        return KubernetesOptions.model_validate(values)
    except ValidationError as error:
        explained = explain_invalid(error, where, KubernetesOptions.model_fields)
        raise usage_error(redact(explained.message), explained.fix) from None


def _refuse_contradictions(options: KubernetesOptions) -> None:
    if not options.image:
        fix = "Give --image, such as my-team/stoker:1. The command prints how to build it."
        raise usage_error("The pod's image is not named.", fix)
    if options.max_replicas is not None and not 0 < options.replicas < options.max_replicas:
        message = f"--replicas is {options.replicas}, and --max-replicas is {options.max_replicas}."
        raise usage_error(
            message, "Scale from 1 or more to a larger number: with no pod, nothing is measured."
        )
    if "prometheus" in options.model_fields_set and not options.max_replicas:
        raise usage_error("--prometheus is for the autoscaler.", "Give --max-replicas too, or neither.")
    if options.hostname and not options.gateway:
        raise usage_error("--hostname is for the HTTPRoute.", "Give --gateway too, or neither.")
    if options.allow_from and not options.network_policy:
        raise usage_error("--allow-from is for the NetworkPolicy.", "Give --network-policy too, or neither.")
    if options.model_path and not options.model_claim and not options.model_path.startswith("/"):
        fix = "Give --model-claim too, or an absolute path in the image."
        raise usage_error(
            f"--model-path {options.model_path} is a folder on a claim, and none is named.", fix
        )
