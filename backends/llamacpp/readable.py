"""Refuses a GGUF file that the build cannot load, and supplies the keys that a file lacks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from launcher.backend import Change, Job, Model

from .install import features
from .install.binary import LlamaServer
from .install.inventory import OLDEST_READY_RELEASE
from .install.source_build import SourceBuild

# For the models that Ollama stores in a layout of its own: where to get them in llama.cpp's.
PUBLISHED_FILES = {"gptoss": "ggml-org/gpt-oss-20b-GGUF or ggml-org/gpt-oss-120b-GGUF"}


def with_answers(server: LlamaServer, models: Sequence[Model]) -> LlamaServer:
    """Ask a user's own server about the models. It may be older than our source, newer, or a fork."""
    drafters = [model.drafter for model in models if model.drafter]
    used = {feature for model in (*models, *drafters) for feature in features.features_of(model)}
    common = features.known_features(OLDEST_READY_RELEASE)  # Each question takes a start of the server.
    doubtful = [feature for feature in used if feature.kind == "architecture" or feature not in common]
    asked = {feature: features.ask(server.executable, feature) for feature in doubtful}
    return replace(server, answers={feature: known for feature, known in asked.items() if known is not None})


def require_readable(job: Job) -> None:
    """The user's own server decides, if it is to be used. Otherwise the pinned source does."""
    model = job.model
    if layout := model.config.get("ollama_layout"):
        message = f"{model.origin.name} has {layout}, which only Ollama's engine reads."
        published = PUBLISHED_FILES.get(model.architecture, "this model from the Hub")
        job.predict_failure("architecture-unsupported", message, f"Serve {published}.")
    server = SourceBuild.pick(job)
    answers = server.answers if server else {}
    known = features.known_features()
    unknown = [
        feature for feature in features.features_of(model) if not answers.get(feature, feature in known)
    ]
    if not unknown:
        return
    listed = " or ".join(f"{feature.kind} {feature.name}" for feature in unknown)
    message = f"llamacpp does not know the {listed} of {model.weights.files[0]}."
    is_only_types = all(feature.kind == "tensor type" for feature in unknown)
    other_file = "a file of this model with another quantisation" if is_only_types else "the original model"
    fix = f"Serve {other_file}, or put a llama-server that reads this file on PATH."
    if server and known.issuperset(unknown):
        message = f"{server.executable} does not know the {listed} of {model.weights.files[0]}."
        fix = "Update it, or take it off PATH: the llamacpp that Stoker installs reads this file."
    cause = "quantization-unsupported" if is_only_types else "architecture-unsupported"
    job.predict_failure(cause, message, fix)


def missing_key_flags(job: Job) -> Iterator[str]:
    for key, value in _missing_keys(job).items():
        yield from ("--override-kv", f"{key}={type(value).__name__}:{value}")


def notes(job: Job) -> Iterator[Change]:
    for key, value in _missing_keys(job).items():
        yield Change(key, None, value, "the file lacks this key of its model's")


def _missing_keys(job: Job) -> dict[str, str | float]:
    """Those that the user's arguments do not set."""
    given = " ".join(job.arguments.words)
    missing = job.model.config.get("missing_keys", {}) if job.model.weights.format == "gguf" else {}
    return {key: value for key, value in missing.items() if f"{key}=" not in given}
