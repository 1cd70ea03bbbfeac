"""Calls the worker's routes that save and restore its prefix cache."""

from collections.abc import Sequence
from pathlib import Path

from launcher.backend import Conversation, EngineCall


class WorkerConversations:
    def held(self, call: EngineCall) -> Sequence[Conversation]:
        return [Conversation(*fields) for fields in call("/conversations/list", {})["conversations"]]

    def save(self, call: EngineCall, conversation: Conversation, file: Path) -> bool:
        call("/conversations/save", {"id": conversation.id, "file": str(file)})
        return True

    def restore(self, call: EngineCall, files: Sequence[Path]) -> Sequence[Conversation | None]:
        ids = call("/conversations/restore", {"files": list(map(str, files))})["ids"]
        held = {conversation.id: conversation for conversation in self.held(call)}
        return [held.get(each) for each in ids]
