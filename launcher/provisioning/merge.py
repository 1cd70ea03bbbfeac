"""Runs the worker that merges an adapter."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from launcher.backend import Environment, Needs, with_ascend_variables
from launcher.files import write_json
from launcher.planning.plan import Plan
from launcher.planning.recipes.preparation_tools import merge_needs
from launcher.process.kept import worker_command
from launcher.process.task import run_task
from launcher.units import MIB
from launcher.workspace import Workspace

# Or torch loads torch_npu, which needs the Ascend libraries.
ON_THE_CPU = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "CUDA_VISIBLE_DEVICES": ""}


def merge_adapter(
    plan: Plan, base: list[Path], out: Path, workspace: Workspace, provide: Callable[[Needs], Environment]
) -> None:
    """Merge the adapter into the safetensors files `base`, and write the result into `out`."""
    origin, adapter = plan.model.origin, plan.model.adapter
    assert adapter is not None
    assert adapter.merge is not None
    python, *beside = map(provide, merge_needs(plan.job))
    folders = (environment.folder for environment in beside if environment.folder)
    job = {
        "libraries": [str(path) for folder in folders for path in folder.glob("lib/python*/site-packages")],
        "base": list(map(str, base)),
        "adapter": str(origin.folder / adapter.weights),
        "config": adapter.config,
        "steps": {name: asdict(step) for name, step in adapter.merge.steps.items()},
        "dtype": plan.recipe.merge_dtype,
        "out": str(out),
    }
    job_file = out.with_name("merge.json")
    write_json(job_file, job)
    command = (*worker_command(python.executable, "merging.merge_adapter"), str(job_file))
    if python.accelerator == "npu":  # transformers imports torch_npu wherever it is installed.
        command = with_ascend_variables(command)
    title = f"Merging {origin.name} into {adapter.base.name}"
    with workspace.reporter.stage("merge", title, len(adapter.merge.steps), "steps") as stage:
        # Without a fixed threshold, glibc keeps the freed tensors of each shard.
        env = {**ON_THE_CPU, "HF_HUB_OFFLINE": "1", "MALLOC_MMAP_THRESHOLD_": str(MIB)}
        run_task(command, workspace, stage, cause="merge-failed", env=env, cwd=out)
