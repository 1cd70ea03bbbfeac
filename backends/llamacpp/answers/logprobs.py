"""The stages that complete llama-server's log-probabilities, and give them OpenAI's form."""

from collections import Counter
from collections.abc import Collection
from contextlib import aclosing
from dataclasses import replace

from launcher.backend import api
from launcher.backend.api import Delta, Events, HttpError, Json, Request, edit_deltas, parsed

LOWEST_LOGPROB = -9999.0
SEARCH_WIDTHS = (64, 4096, 2**20)  # alternatives; the last is more than any vocabulary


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
        entries = [entry for entry in _entries(delta) if entry["id"] not in self._ends]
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


class FillLogprobs(api.BackendStage):
    """Upstream leaves out tokens that are part of a character or of a stop string. This asks for each again.

    Only a whole reply says which tokens those were.
    """

    def __call__(self, request: Request) -> Events:
        prompt = request.fields.get("prompt_tokens", request.fields.get("prompt"))
        if "n_probs" not in request.fields or request.streams or not isinstance(prompt, list):
            return self.inner(request)
        return self._filled(request, prompt)

    async def _filled(self, request: Request, prompt: list[int]) -> Events:
        async with aclosing(parsed(self.inner(request.changed(verbose=True, return_tokens=True)))) as events:
            async for event in events:
                tokens = event.envelope.pop("__verbose", {}).get("tokens")
                if isinstance(event, Delta) and tokens:
                    entries = await self._all_entries(request, prompt, tokens, _entries(event))
                    event.choice["logprobs"] = {"content": entries}
                yield event

    async def _all_entries(
        self, request: Request, prompt: list[int], tokens: list[int], given: list[Json]
    ) -> list[Json]:
        missing = Counter(tokens) - Counter(entry["id"] for entry in given)
        in_order = (entry for entry in given if entry["id"] not in missing)
        entries = []
        for position, token in enumerate(tokens):
            entry = None if token in missing else next(in_order)
            if entry is None or (position and tokens[position - 1] in missing):  # That has their bytes too.
                entry = await self._score(request, prompt + tokens[:position], token)
            entries.append(entry)
        return entries

    async def _score(self, request: Request, before: list[int], token: int) -> Json:
        """Make the engine write a letter instead, and find the token among the alternatives."""
        letter = (await self.engine.encode("a", False))[-1]
        fields = {"prompt": before, "max_tokens": 1, "temperature": 0, "logit_bias": {str(letter): 1000}}
        for width in SEARCH_WIDTHS:
            events = parsed(self.inner(replace(request, fields={**fields, "n_probs": width})))
            deltas = [event async for event in events if isinstance(event, Delta)]
            others = _entries(deltas[0])[0]["top_logprobs"]
            for other in others:
                if other["id"] == token:
                    return {**other, "top_logprobs": others[: request.fields["n_probs"]]}
        raise HttpError(502, "The engine gave no log-probability for a token of its reply.", "engine_failed")


def _entries(delta: Delta) -> list[Json]:
    """As the engine sent them, which is in a chat's form on both routes."""
    return list((delta.choice.get("logprobs") or {}).get("content") or ())
