"""serve k8s MODEL"""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, cast, get_origin

import typer
from pydantic.fields import FieldInfo

from launcher.cli.options import ModelsArgument, Session, with_settings
from launcher.cli.output import show
from launcher.config import Tag, tagged
from launcher.config.kubernetes import SERVING_IN_A_POD, KubernetesOptions, load_kubernetes_options
from launcher.errors import usage_error
from launcher.flags import flag_of

FOR_A_POD = [
    name
    for name in tagged(Tag.PLANNING, Tag.DEFAULTS, Tag.DEADLINE)
    if name not in ("image", "engine_python", "no_install")
]


def _with_kubernetes_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each of the `KubernetesOptions`, in place of its **flags."""
    *own, _ = inspect.signature(command).parameters.values()
    flags = [_flag(name, field) for name, field in KubernetesOptions.model_fields.items()]
    command.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    return command


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """The value stays text, and None when it is not given. The flag of a list is repeated."""
    shown = cast(dict[str, Any], field.json_schema_extra)
    spelling = flag_of(name)
    kind: Any = list[str] if get_origin(field.annotation) is tuple else str
    if shown["metavar"] is None:
        kind = bool
        if field.default is None:
            spelling += f"/{flag_of(f'no_{name}')}"
    option = typer.Option(
        spelling,
        help=field.description,
        metavar=shown["metavar"],
        show_default=str(field.default) if field.default else False,
        rich_help_panel=shown["heading"],
    )
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=None)


@with_settings(*FOR_A_POD, *SERVING_IN_A_POD)
@_with_kubernetes_flags
def k8s(session: Session, model: ModelsArgument = None, **flags: Any) -> None:
    """Print Kubernetes manifests that pin the plan for --profile."""
    from launcher.config.model_list import listed_models
    from launcher.deploy.kubernetes.cluster_plan import check_settings, plan_for_cluster
    from launcher.deploy.kubernetes.instructions import apply_command, setup_commands, wait_commands
    from launcher.deploy.kubernetes.manifests import manifests
    from launcher.deploy.kubernetes.notes import notes_for, tips_for, warnings_for
    from launcher.deploy.kubernetes.target import Target
    from launcher.deploy.kubernetes.yaml_files import to_yaml, write_folder
    from launcher.facts.gather import gather_each

    options = load_kubernetes_options(flags, session.settings)
    check_settings(session.settings)
    in_a_pod = {"image": options.engine_image, "engine_python": None, "no_install": False}
    listed = [each.with_flags(**in_a_pod) for each in listed_models(model, session.settings)]
    listed = [each.with_flags(prefer=each.settings.prefer or "quality") for each in listed]
    if len(listed) > 1 and (attached := next((each for each in listed if each.settings.attach), None)):
        message = f"{attached.name} is attached, and a pod serves only the engines that it starts."
        raise usage_error(message, "Name the other models in the command, or remove its `attach`.")
    joint = plan_for_cluster(gather_each(listed, to_run=False), session.settings)
    target = Target(joint, session.settings, options)
    objects = manifests(target)
    warnings = list(warnings_for(target))
    notes = list(notes_for(target))
    tips = list(tips_for(target))
    comments = [*warnings, *notes, *tips]
    commands = list(setup_commands(target))
    after_apply = list(wait_commands(target, objects))
    document = {
        "manifests": objects,
        "notes": comments,
        "commands": commands,
        "after_apply": after_apply,
        "plan": joint.to_json(),
    }
    text = to_yaml(objects, comments).rstrip("\n")
    if options.out:
        files = list(map(str, write_folder(options.out, objects, comments)))
        document["files"] = files
        text = "\n".join(files)
        commands = [*commands, apply_command(target)]

    for each, plan in zip(listed, joint.plans, strict=True):
        reporter = session.for_model(each).reporter
        reporter.fact("Engine", f"{plan.describe()} ({plan.reason})")
        reporter.fact("Capacity", plan.describe_capacity())
        for change in plan.changes:
            reporter.fact("Change", str(change))
    for warning in warnings:
        session.reporter.warn(warning)
    for label, lines in (("Note", notes), ("Tip", tips), ("Run", commands), ("Wait", after_apply)):
        for line in lines:
            session.reporter.fact(label, line)
    session.answer(document, lambda: show(text))
