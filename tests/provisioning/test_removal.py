"""`serve rm` removes what is Stoker's, and nothing else. The other program is the Hub's real client."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download, scan_cache_dir, snapshot_download
from support.commands import ROOT, eventually, in_process, run, scripted, succeed
from support.gguf_files import write_model_file
from support.models import with_random_weights, write_model
from support.ollama import write_stored_model
from support.remote_stores import on

WEIGHTS = "model.safetensors"
ONE_ENGINE = ("--backend", "transformers")
TEMPLATE = ROOT / "tests/support/agent_template.jinja"
ANY_MACHINE = ("--profile", "rtx-3090")


@pytest.fixture(autouse=True)
def _published(own_stores, hub, tmp_path):
    hub.repos["org/tiny"] = with_random_weights(write_model(tmp_path / "tiny"), 2)


@pytest.fixture
def cache(hub):
    return Path(hub.env["HF_HUB_CACHE"])


def pull(name, *flags):
    """Without flags, it gets a chat template, and so a prepared copy."""
    answer = in_process("pull", name, *(flags or (*ONE_ENGINE, "--chat-template", TEMPLATE)))
    assert answer["ok"], answer
    return Path(answer["path"])


def listed():
    return [model["reference"] for model in in_process("list", *ONE_ENGINE)["models"]]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def removed_kinds(answer):
    return [each["kind"] for model in answer["models"] for each in model["removed"]]


@on("hub", "modelscope")
def test_a_download_goes_with_its_copy_and_records(remote, hub, home, tmp_path):
    address = remote.publish("small", hub.repos["org/tiny"])
    other = remote.publish("other", write_model(tmp_path / "other"))
    kept = pull(other)
    pull(address)
    answer = in_process("rm", address)
    assert removed_kinds(answer) == ["model", "weights", "records"]
    assert 2 * 2**20 < answer["freed_bytes"] < 3 * 2**20
    assert (listed(), list(home.glob("prepared/*"))) == ([other], [kept])
    assert len(list(home.glob("verified/*"))) == 1
    assert in_process("rm", address)["error"]["cause"] == "model-not-found"
    assert (pull(address) / WEIGHTS).read_bytes() == (hub.repos["org/tiny"] / WEIGHTS).read_bytes()


def test_the_hubs_client_finds_a_sound_cache_afterwards(cache):
    pull("org/tiny")
    result = run("rm", "TINY")
    assert "Removed org/tiny, and freed 2 MiB." in result.out
    scanned = scan_cache_dir(cache)
    assert (scanned.repos, scanned.warnings) == (frozenset(), [])


@pytest.mark.parametrize(
    "absent",
    [(), ("stoker-receipts/*",), ("stoker-receipts/*", "*.lock")],
    ids=["this release", "earlier release", "and a client without locks"],
)
def test_only_the_files_that_stoker_fetched_are_removed(hub, cache, tmp_path, absent):
    folder = hub.repos["org/tiny-GGUF"] = tmp_path / "gguf"
    folder.mkdir()
    for kind in ("Q8_0", "Q5_0", "Q4_0"):
        write_model_file(folder / f"tiny-{kind}.gguf", layers=2, hidden=512, **{"general.name": kind})

    def their_download(kind):
        return Path(hf_hub_download("org/tiny-GGUF", f"tiny-{kind}.gguf", cache_dir=cache, endpoint=hub.url))

    theirs = [their_download("Q8_0")]
    pull("org/tiny-GGUF:Q4_0", *ANY_MACHINE)
    theirs.append(their_download("Q5_0"))
    for kind in ("Q8_0", "Q5_0"):  # Stoker hashes these, and they are still not its own.
        pull(f"org/tiny-GGUF:{kind}", *ANY_MACHINE)
    for pattern in absent:
        for file in cache.glob(f".locks/*/{pattern}"):
            file.unlink()
    (model,) = in_process("rm", "org/tiny-GGUF")["models"]
    assert [each["command"] for each in model["left"]] == ["hf cache rm model/org/tiny-GGUF"]
    assert sorted(theirs[0].parent.iterdir()) == sorted(theirs)
    assert all(file.read_bytes() == (folder / file.name).read_bytes() for file in theirs)
    assert (len(list(cache.glob("*/blobs/*"))), scan_cache_dir(cache).warnings) == (2, [])


def test_a_download_of_the_hubs_client_stays_and_our_copy_goes(hub, cache):
    snapshot_download("org/tiny", cache_dir=cache, endpoint=hub.url)
    copy = pull("org/tiny")
    before = contents(cache)
    assert "hf cache rm model/org/tiny" in run("rm", "org/tiny").out
    refusal = run("rm", "org/tiny", "--json")
    assert (refusal.code, refusal.error["cause"]) == (3, "model-not-ours")
    assert (copy.exists(), contents(cache)) == (False, before)


def test_a_file_that_was_fetched_again_by_another_or_edited_stays(hub, cache):
    pull("org/tiny")
    (snapshot,) = cache.glob("*/snapshots/*")
    (snapshot / "tokenizer.json").write_text('{"edited": 1}')
    hf_hub_download("org/tiny", WEIGHTS, cache_dir=cache, endpoint=hub.url, force_download=True)
    in_process("rm", "org/tiny")
    assert sorted(file.name for file in snapshot.iterdir() if file.exists()) == [WEIGHTS, "tokenizer.json"]


def test_a_tag_removes_one_file_of_several(hub, cache, tmp_path):
    folder = hub.repos["org/tiny-GGUF"] = tmp_path / "gguf"
    folder.mkdir()
    for kind in ("Q8_0", "Q4_0"):
        write_model_file(folder / f"tiny-{kind}.gguf", layers=2, hidden=512, **{"general.name": kind})
        pull(f"org/tiny-GGUF:{kind}", *ANY_MACHINE)
    assert in_process("rm", "org/tiny-GGUF:Q5_0")["error"]["cause"] == "model-not-found"
    in_process("rm", "org/tiny-GGUF:q8_0")
    assert [file.name for file in cache.glob("*/snapshots/*/*") if file.exists()] == ["tiny-Q4_0.gguf"]
    assert len(list(cache.glob("*/blobs/*"))) == 1
    in_process("rm", "org/tiny-GGUF:Q4_0")
    assert list(cache.glob("models--*")) == []


def test_a_tag_leaves_the_weights_in_another_format(hub, cache):
    write_model_file(hub.repos["org/tiny"] / "tiny-Q8_0.gguf", layers=2, hidden=512)
    pull("org/tiny:Q8_0", *ANY_MACHINE)
    pull("org/tiny", *ONE_ENGINE)
    in_process("rm", "org/tiny:Q8_0")
    left = {file.name for file in cache.glob("*/snapshots/*/*") if file.exists()}
    assert (WEIGHTS in left, "tiny-Q8_0.gguf" in left) == (True, False)


def test_an_unfinished_download_is_removed(cache):
    partial = cache / "models--org--tiny/stoker-partial-1/abc"
    partial.parent.mkdir(parents=True)
    partial.write_bytes(b"x" * 5000)
    assert (in_process("rm", "tiny")["freed_bytes"], list(cache.iterdir())) == (5000, [])


def test_a_folder_stays_and_only_its_own_copy_goes(tmp_path):
    folder, namesake = (write_model(tmp_path / each / "mine") for each in ("a", "b"))
    before = contents(folder)
    copy, other_copy = pull(folder), pull(namesake)
    (model,) = in_process("rm", folder)["models"]
    assert [each["path"] for each in model["left"]] == [str(folder)]
    assert (contents(folder), copy.exists(), other_copy.exists()) == (before, False, True)
    assert in_process("rm", folder)["error"]["cause"] == "model-not-ours"
    shutil.rmtree(namesake)
    assert (in_process("rm", namesake)["ok"], other_copy.exists()) == (True, False)


def test_the_stores_of_other_programs_stay(tmp_path):
    write_stored_model(tmp_path / "ollama", "registry.ollama.ai/library/qwen3/8b", 0.001)
    write_model(tmp_path / "lmstudio/models/org/studied")
    write_model(tmp_path / "modelscope/models/org--scoped/snapshots/master")
    before = contents(tmp_path)
    errors = [in_process("rm", name)["error"] for name in ("qwen3:8b", "studied", "scoped")]
    assert {error["cause"] for error in errors} == {"model-not-ours"}, errors
    assert "ollama rm qwen3:8b" in errors[0]["fix"]
    assert contents(tmp_path) == before


@pytest.mark.parametrize("moved", ["models--org--tiny", "models--org--tiny/blobs"])
def test_no_link_is_followed(cache, home, tmp_path, moved):
    outside = tmp_path / "outside"
    outside.mkdir()
    for folder in (pull("org/tiny"), cache / moved):
        folder.symlink_to(shutil.move(folder, outside))
    before = contents(outside)
    (model,) = in_process("rm", "org/tiny")["models"]
    assert str(outside / Path(moved).name) in [each["path"] for each in model["left"]]
    assert (contents(outside), list(home.glob("prepared/*"))) == (before, [])


def test_a_copy_that_an_adapter_was_merged_into_goes_with_its_base(home):
    pull("org/tiny")
    merged = home / "prepared/tuned-0123456789ab"
    merged.mkdir()
    manifest = {"format": 1, "model": "me/tuned", "revision": "a" * 40, "adapter": {"base": "org/tiny"}}
    (merged / "stoker-manifest.json").write_text(json.dumps(manifest))
    in_process("rm", "org/tiny")
    assert list(home.glob("prepared/*")) == []


def test_a_short_name_that_fits_two_models_removes_neither(hub):
    for name in ("Qwen/Qwen3-8B", "Qwen/Qwen3-8B-AWQ"):
        hub.repos[name] = hub.repos["org/tiny"]
        pull(name)
    assert in_process("rm", "qwen3:8b")["error"]["cause"] == "usage"
    assert len(listed()) == 2


def test_a_model_in_use_is_refused_until_it_is_unloaded(hub, serve, home, tmp_path):
    hub.repos["org/plain"] = write_model(tmp_path / "plain")  # It is served from the download itself.
    pull("org/plain", *ONE_ENGINE)
    server = serve("--on-demand", env=scripted())
    assert server.chat(model="org/plain").status == 200
    assert in_process("rm", "org/plain")["error"]["cause"] == "model-in-use"
    assert server.chat(model="org/plain").status == 200
    succeed("unload", "org/plain")
    eventually(lambda: in_process("rm", "org/plain")["ok"], timeout=10)
    assert (listed(), list(home.glob("measurements/*"))) == ([], [])


def test_the_cache_shows_the_hubs_downloads_and_never_cleans_them(cache):
    pull("org/tiny")
    before = contents(cache)
    (entry,) = in_process("cache", "hub")["entries"]
    assert (entry["name"], entry["bytes"] > 2 * 2**20) == ("org/tiny", True)
    for names in ([], ["weights"], ["hub"], ["org/tiny"]):
        assert in_process("cache", *names, "--clean")["ok"]
    assert contents(cache) == before
