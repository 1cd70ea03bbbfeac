import os
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import commands, models, selection
from support.hub import FakeHub

# With this set, each of thousands of processes would compile the same modules again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Under nohup every child would ignore SIGHUP too, and the tests that send it would wait for ever.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

REAL_THINGS = {"engine_python", "llama_server", "smollm", "distilgpt2"}
pytest_plugins = [
    "support.engines",
    "support.gpu_engines",
    "support.playback",
    "support.rigs",
    "support.product_image",  # Each comes after the plugins that it imports.
    "support.cluster",
    "support.object_servers",
    "support.remote_stores",
    "support.sentence_transformers_reference",
    "support.vulkan",
]


def pytest_configure(config):
    """Each worker gets its own cores. Engines then size themselves to those, and do not spin against each other."""
    config.addinivalue_line("markers", "only_with_all: support/selection.py keeps it out of the default run")
    if (worker := getattr(config, "workerinput", None)) and hasattr(os, "sched_setaffinity"):
        cores, count = sorted(os.sched_getaffinity(0)), worker["workercount"]
        os.sched_setaffinity(0, cores[int(worker["workerid"][2:]) % len(cores) :: count])


def pytest_ignore_collect(collection_path, config):
    """The quick subset is spared the imports of files that are slow as a whole."""
    if config.option.markexpr == "not slow" and collection_path.match("test_*.py"):
        return "\npytestmark = pytest.mark.slow\n" in collection_path.read_text() or None
    return None


def file_of(item):
    return item.path.relative_to(Path(__file__).parent).as_posix()


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Marks the tests before -m selects among them, and sorts the files after pytest has grouped their cases."""
    for item in items:
        if selection.runs_only_with_all(file_of(item), item.name, item.fixturenames):
            item.add_marker("only_with_all")
            item.add_marker("slow")
        elif REAL_THINGS & set(item.fixturenames):
            item.add_marker("slow")
    yield
    if "hardware" not in config.option.markexpr:
        items[:] = [item for item in items if not item.get_closest_marker("hardware")]
    items.sort(key=lambda item: selection.place_in_queue(file_of(item)))


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_users_settings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("STOKER_")]:
            patch.delenv(name)
        empty = tmp_path_factory.mktemp("settings") / "empty.toml"
        empty.touch()
        patch.setenv("STOKER_CONFIG", str(empty))
        patch.setenv("STOKER_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder that can be planned, and served by the scripted engine."""
    return models.write_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def serve(home):
    """Starts servers, and stops what is left of them."""
    started = []

    def start(*arguments, wait=True, **options):
        started.append(commands.Server(*arguments, **options))
        return started[-1].wait() if wait else started[-1]

    yield start
    for server in started:
        server.close()


@pytest.fixture
def spawn():
    started = []

    def start(*command, **options):
        started.append(subprocess.Popen([str(word) for word in command], **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def hub(tmp_path):
    with FakeHub(tmp_path / "hub-cache") as fake:
        yield fake


@pytest.fixture
def own_stores(hub, home, tmp_path, monkeypatch):
    """Every store is empty and the test's own, so the models of this machine are not found."""
    stores = {"OLLAMA_MODELS": "ollama", "LMSTUDIO_HOME": "lmstudio", "MODELSCOPE_CACHE": "modelscope"}
    for name, value in {**hub.env, **{name: str(tmp_path / each) for name, each in stores.items()}}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def shared():
    folder = commands.ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("other people's samples are not beside this clone, in ../shared")
    return folder
