"""Our patches to llama.cpp, and the builds that their hash names."""

import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
from launcher.backends.llamacpp.install import source_tree
from support.commands import succeed


def test_a_changed_patch_gives_another_revision(tmp_path):
    (tmp_path / "install").mkdir()
    module = shutil.copy(source_tree.__file__, tmp_path / "install")
    patches = shutil.copytree(source_tree.PATCHES[0].parent, tmp_path / "patches")
    assert runpy.run_path(module)["REVISION"] == source_tree.REVISION
    with open(patches / source_tree.PATCHES[-1].name, "a") as file:
        file.write("+\n")
    assert runpy.run_path(module)["REVISION"] != source_tree.REVISION


@pytest.mark.slow
def test_git_applies_them_to_the_pinned_source(llama_server, tmp_path):
    (upstream,) = llama_server.parents[2].glob("llamacpp-source-*/tree")
    tree = shutil.copytree(upstream, tmp_path / "tree", ignore=shutil.ignore_patterns(".git"))
    for file in source_tree.PATCHES:
        subprocess.run(["git", "apply", file], cwd=tree, check=True)
    assert "stoker_share_prefixes();" in (tree / "tools/server/server-context.cpp").read_text()


@pytest.mark.slow
def test_an_earlier_revision_serves_until_a_build_from_source_is_asked_for(
    serve, llama_server, smollm_gguf, home
):
    current = llama_server.parents[1]
    assert source_tree.REVISION in current.name
    earlier = shutil.copytree(current, home / "engines" / current.name.replace(source_tree.REVISION, "p1"))
    env = {"STOKER_SHARED_HOME": str(home)}
    server = serve(smollm_gguf, env=env)
    assert "Paris" in server.answer()
    assert Path(server.plan["command"][0]).is_relative_to(earlier)
    again = succeed("plan", smollm_gguf, "--from-source", env=env)
    assert Path(again["command"][0]).is_relative_to(home / "engines" / current.name)
    assert again["install"] != []
