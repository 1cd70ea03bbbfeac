"""The stage that gives llama-server's log-probabilities OpenAI's form."""

from collections.abc import Collection
from dataclasses import replace

from launcher.backend import api
from launcher.backend.api import Delta, Events, Json, Request, edit_deltas

LOWEST_LOGPROB = -9999.0


class ShapeLogprobs(api.BackendStage):
    def __call__(self, request: Request) -> Events:
        fields = dict(request.fields)
        alternatives = fields.pop("logprobs", None)
        top_logprobs = fields.pop("top_logprobs", 0)
        if alternatives is None or (request.is_chat and not alternatives):
            return self.inner(replace(request, fields=fields))
        ends = set(fields.get("stop_token_ids", ()))
        if not fields.get("ignore_eos") or request.is_constrained:
            ends |= self.engine.rules.end_tokens.keys()
        reply = _Logprobs(request.is_chat, int(top_logprobs if request.is_chat else alternatives), ends)
        # With no alternative it reports nothing. It refuses `logprobs` in a stream with tools, but not this.
        fields["n_probs"] = max(1, reply.alternatives)
        return edit_deltas(self.inner(replace(request, fields=fields)), reply.shape)


class _Logprobs:
    """Those of one reply. The token that ends it has none."""

    def __init__(self, is_chat: bool, alternatives: int, ends: Collection[int]) -> None:
        self.alternatives = alternatives
        self._is_chat = is_chat
        self._ends = ends
        self._offset = 0

    def shape(self, delta: Delta) -> None:
        entries = [entry for entry in engine_entries(delta) if entry["id"] not in self._ends]
        for entry in entries:  # Upstream gives no text to a token that might begin a stop string.
            same = (other for other in entry["top_logprobs"] if other["id"] == entry["id"])
            own = next(same, entry)
            if own["token"] and own["bytes"] == list(own["token"].encode()):
                entry["bytes"] = own["bytes"]
        delta.logprobs = self._of_chat(entries) if self._is_chat else self._of_completion(entries)

    def _of_chat(self, entries: list[Json]) -> Json:
        content = []
        for entry in entries:
            others = [_described(other) for other in entry["top_logprobs"][: self.alternatives]]
            content.append({**_described(entry), "top_logprobs": others})
        return {"content": content}

    def _of_completion(self, entries: list[Json]) -> Json:
        chosen = [_described(entry) for entry in entries]
        offsets = []
        for token in chosen:
            offsets.append(self._offset)
            self._offset += len(token["token"])
        alternatives = []
        for entry in entries:
            best: Json = {}
            for other in map(_described, entry["top_logprobs"][: self.alternatives]):
                best.setdefault(other["token"], other["logprob"])  # Parts of characters all print alike.
            alternatives.append(best)
        return {
            "tokens": [token["token"] for token in chosen],
            "token_ids": [entry["id"] for entry in entries],
            "token_logprobs": [token["logprob"] for token in chosen],
            "top_logprobs": alternatives,
            "text_offset": offsets,
        }


def _described(entry: Json) -> Json:
    text = bytes(entry["bytes"]).decode(errors="replace")
    return {"token": text, "logprob": max(entry["logprob"], LOWEST_LOGPROB), "bytes": entry["bytes"]}


def engine_entries(delta: Delta) -> list[Json]:
    """As the engine sent them, which is in a chat's form on both routes."""
    return list((delta.choice.get("logprobs") or {}).get("content") or ())
