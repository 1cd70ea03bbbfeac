"""serve k8s MODEL"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.options import ModelsArgument, Session, with_settings
from launcher.cli.output import show
from launcher.config import Tag, tagged
from launcher.errors import usage_error

FOR_A_POD = [
    name
    for name in tagged(Tag.PLANNING, Tag.DEFAULTS, Tag.DEADLINE)
    if name not in ("image", "engine_python", "no_install")
]


@with_settings(*FOR_A_POD, "no_auth", "allow_origin", "allow_image_urls", "log_prompts", "idle_unload")
def k8s(
    session: Session,
    model: ModelsArgument = None,
    *,
    image: Annotated[str, typer.Option(metavar="IMAGE", help="Your image, built from Stoker's Dockerfile.")],
    engine_image: Annotated[
        str | None, typer.Option(metavar="IMAGE", help="The image of an engine that has one.")
    ] = None,
    replicas: Annotated[
        int, typer.Option(metavar="N", min=0, max=10_000, help="Servers behind the Service.")
    ] = 1,
    max_replicas: Annotated[
        int | None, typer.Option(metavar="N", max=10_000, help="Let KEDA scale from --replicas up to this.")
    ] = None,
    prometheus: Annotated[
        str | None, typer.Option(metavar="URL", help="Where KEDA finds Prometheus, for --max-replicas.")
    ] = None,
    monitoring: Annotated[
        bool, typer.Option("--monitoring", help="Add a ServiceMonitor and alert rules.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a file for each object, and a kustomization.")
    ] = None,
    namespace: Annotated[
        str | None, typer.Option(metavar="NAME", help="Put the objects in this namespace.")
    ] = None,
    node_selector: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="A label that nodes must have. Default: the card's."),
    ] = None,
    cache_claim: Annotated[
        str | None, typer.Option(metavar="NAME", help="Keep the cache on this claim.")
    ] = None,
    model_claim: Annotated[
        str | None, typer.Option(metavar="NAME", help="The claim that holds a model's folder.")
    ] = None,
    secret: Annotated[
        str | None, typer.Option(metavar="NAME", help="The Secret with api-key and the stores' credentials.")
    ] = None,
    service_account: Annotated[
        str | None, typer.Option(metavar="NAME", help="Run as this account, for a cloud's workload identity.")
    ] = None,
) -> None:
    """Print Kubernetes manifests that pin the plan for --profile."""
    from launcher.config.model_list import listed_models
    from launcher.deploy.kubernetes.cluster_plan import plan_for_cluster
    from launcher.deploy.kubernetes.instructions import caveats, setup_commands
    from launcher.deploy.kubernetes.manifests import manifests
    from launcher.deploy.kubernetes.target import PROMETHEUS, Target, parse_labels
    from launcher.deploy.kubernetes.yaml_files import to_yaml, write_folder
    from launcher.facts.gather import gather_each

    if not session.settings.profile:
        fix = "Give --profile: one from `serve profiles`, or from `serve doctor --save-profile` on a node."
        raise usage_error("Manifests are made for a kind of node, and none is named.", fix)
    if session.settings.on_demand:
        raise usage_error("A pod has no models to load on demand.", "Remove on_demand from the settings.")
    if prometheus and not max_replicas:
        raise usage_error("--prometheus is for the autoscaler.", "Give --max-replicas too, or neither.")
    in_a_pod = {"image": engine_image, "engine_python": None, "no_install": False}
    listed = [each.with_flags(**in_a_pod) for each in listed_models(model, session.settings)]
    listed = [each.with_flags(prefer=each.settings.prefer or "quality") for each in listed]
    if len(listed) > 1 and (attached := next((each for each in listed if each.settings.attach), None)):
        message = f"{attached.name} is attached, and a pod serves only the engines that it starts."
        raise usage_error(message, "Name the other models in the command, or remove its `attach`.")
    joint = plan_for_cluster(gather_each(listed, to_run=False), session.settings)
    target = Target(
        joint,
        session.settings,
        image,
        replicas=replicas,
        namespace=namespace,
        node_selector=parse_labels(node_selector or []),
        cache_claim=cache_claim,
        model_claim=model_claim,
        secret=secret,
        service_account=service_account,
        max_replicas=max_replicas,
        prometheus=prometheus or PROMETHEUS,
        monitoring=monitoring,
    )
    objects, notes, commands = manifests(target), list(caveats(target)), list(setup_commands(target))

    for each, plan in zip(listed, joint.plans, strict=True):
        reporter = session.for_model(each).reporter
        reporter.fact("Engine", f"{plan.describe()} ({plan.reason})")
        for change in plan.changes:
            reporter.fact("Change", str(change))
    for label, lines in (("Note", notes), ("Run", commands)):
        for line in lines:
            session.reporter.fact(label, line)
    document = {"manifests": objects, "notes": notes, "commands": commands, "plan": joint.to_json()}
    if out is None:
        return session.answer(document, lambda: show(to_yaml(objects, notes).rstrip("\n")))
    files = list(map(str, write_folder(out, objects, notes)))
    session.reporter.fact("Run", shlex.join(["kubectl", "apply", "-k", str(out)]))
    return session.answer({**document, "files": files}, lambda: show("\n".join(files)))
