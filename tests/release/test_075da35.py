"""What release 075da35 wrote still opens. Its files, in the folder of that name, never change."""

import json
import shutil
from pathlib import Path

import pytest
from support.commands import scripted, succeed
from support.models import fingerprint, write_model
from support.stored import pretend_installed

RELEASE = Path(__file__).with_name("075da35")


def test_a_servers_record_opens(serve, home, tiny):
    serve(tiny, env=scripted())
    (path,) = home.glob("servers/*.json")
    running, released = json.loads(path.read_text()), json.loads((RELEASE / "server.json").read_text())
    path.write_text(json.dumps(released | {key: running[key] for key in ("pid", "birth", "host")}))
    (listed,) = succeed("ps")["servers"]
    assert [listed[key] for key in ("url", "backend")] == [released["url"], "scripted"]


def test_settings_and_a_saved_profile_open(tiny):
    plan = succeed("plan", tiny, "--config", RELEASE / "settings.toml", "--profile", RELEASE / "profile.toml")
    assert (plan["context"], plan["fallbacks"], plan["memory"]["available"]) == (4096, [], 10800 * 2**20)


@pytest.mark.slow
def test_a_prepared_copy_is_used_and_not_made_again(home, tmp_path):
    model = write_model(tmp_path / "tiny", torch_dtype="bfloat16", chat_template=None)
    arguments = ("prepare", model, "--profile", "t4", "--backend", "transformers")
    copy = Path(succeed(*arguments)["path"])
    shutil.copy(RELEASE / "stoker-manifest.json", copy)
    before = fingerprint(copy)
    assert (succeed(*arguments)["path"], fingerprint(copy)) == (str(copy), before)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("profile", "backend", "name"),
    [("t4", "vllm", "tiny-cfe91af5f812"), ("cpu-16gb", "llamacpp", "tiny-955b80f46184")],
)
def test_a_prepared_copy_is_looked_for_under_the_same_name(hub, tmp_path, profile, backend, name):
    hub.repos["org/tiny"] = write_model(tmp_path / "tiny", torch_dtype="bfloat16", chat_template=None)
    env = {**hub.env, "HF_HUB_CACHE": "/no-such-cache"}  # Its path is part of the name.
    plan = succeed("plan", "org/tiny", "--profile", profile, "--backend", backend, env=env)
    assert f"/prepared/{name}" in " ".join(plan["command"])


@pytest.mark.slow
def test_installed_engines_are_used_and_not_installed_again(home):
    folders = {
        "transformers": "transformers-4c809f4d0725",
        "llamacpp": "llamacpp-cpu-b77904172544",
        "llamacpp-source": "llamacpp-source-f5e6915",
    }
    for engine, folder in folders.items():
        pretend_installed(home / "engines" / folder, RELEASE / f"{engine}-environment.json")
    for engine in ("transformers", "llamacpp"):
        found = succeed("install", engine, "--profile", "cpu-16gb", env={"STOKER_NO_INSTALL": "1"})
        assert (found["installed"], folders[engine] in found["path"]) == (False, True)
