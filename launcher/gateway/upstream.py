"""One start of an engine, as the gateway sees it: its address, and what it serves."""

from dataclasses import dataclass, field
from pathlib import Path

from launcher.backend.api import Api, Json, Request
from launcher.config import Task
from launcher.models.answer_rules import AnswerRules
from launcher.models.pooling import Pooling
from launcher.models.templates.reasoning import Reasoning
from launcher.process.watched_files import WatchedFiles

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"


@dataclass(frozen=True)
class Upstream:
    url: str
    key: str = field(repr=False)
    health: str
    model_name: str
    backend: str
    api: Api
    chat_stops: tuple[str, ...] = ()
    context: int | None = None  # None, here and below: an attached engine has not said
    vocabulary: int | None = None
    takes_images: bool = True
    shows_tools: bool = True  # False: the model's chat template has no place for them
    reasoning: Reasoning | None = None
    parses_reasoning: bool = False
    rules: AnswerRules = field(default_factory=AnswerRules)
    tokenizer: Path | None = None  # the model's tokenizer.json
    task: Task = "generate"
    pooling: Pooling | None = None
    is_encoder_decoder: bool = False
    weights: WatchedFiles = field(default_factory=WatchedFiles)
    key_names: tuple[str, ...] = ()  # of the API keys when we started it

    def serves(self, task: Task) -> bool:
        """Some engines also embed with a model that generates, if the user starts them so."""
        passes_through = self.task == "generate" and EMBEDDINGS in self.api.extra_routes
        return task == self.task or (task == "embed" and passes_through)

    def request_body(self, request: Request) -> Json:
        return self.api.request_body(request, self.model_name)

    @property
    def pooling_tokenizer(self) -> Path | None:
        """The file that the gateway tokenizes with, to embed or rerank."""
        if not (self.pooling and self.tokenizer):
            return None
        path = self.tokenizer
        if self.api.pooling:
            path = path.with_name(self.api.pooling.tokenizer_file())
        return path if path.is_file() else None

    @property
    def headers(self) -> dict[str, str]:
        authorization = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        return {"Content-Type": "application/json", **authorization}
