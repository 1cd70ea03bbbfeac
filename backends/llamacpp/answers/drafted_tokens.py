"""The stages that keep answers right on builds whose speculative decoding has faults.

Upstream reports a log-probability of 0, and no alternatives, for each token of a step that had a draft.
"""

from contextlib import aclosing

from launcher.backend import api
from launcher.backend.api import Delta, Events, HttpError, Json, Request, parsed

from .logprobs import engine_entries

CERTAIN = 1e4  # a bias that makes the engine pick a token
MOST_ALTERNATIVES = 1024
PART_OF_A_CHARACTER = "\ufffd"
NO_SPECULATION = "Start the server with --no-speculation, or run `serve install llamacpp --from-source`."


class SkipDrafts(api.BackendStage):
    """For builds in which a request can turn speculation off.

    They also drop the last draft of a reply that reaches `max_tokens`, although they count it.
    """

    def __call__(self, request: Request) -> Events:
        if "n_probs" in request.fields or "max_tokens" in request.fields:
            request = request.changed(**{"speculative.n_max": 0})
        return self.inner(request)


class JoinScoredStreams(api.BackendStage):
    """For `RescoreDrafts`. A stream does not even name the drafted tokens, so ask for a whole reply."""

    def __call__(self, request: Request) -> Events:
        if request.streams and request.wants_logprobs:
            return self._in_one_piece(request)
        return self.inner(request)

    async def _in_one_piece(self, request: Request) -> Events:
        async with aclosing(parsed(self.inner(request.without_stream()))) as events:
            async for event in events:
                if request.is_chat:
                    event.envelope["object"] = "chat.completion.chunk"
                yield event


class RescoreDrafts(api.BackendStage):
    """For builds in which it cannot. Asks the engine again for each log-probability that it has lost.

    The reply is whole by then, so its slot is free and still holds the prompt.
    """

    def __call__(self, request: Request) -> Events:
        return self._rescored(request) if "n_probs" in request.fields else self.inner(request)

    async def _rescored(self, request: Request) -> Events:
        async with aclosing(parsed(self.inner(request))) as events:
            async for event in events:
                entries = engine_entries(event) if isinstance(event, Delta) else []
                if any(map(_is_lost, entries)):
                    await _Reply(self.engine, request).mend(entries)
                yield event


class _Reply:
    """The tokens of one reply so far, with which the engine can score the next."""

    def __init__(self, engine: api.RunningEngine, request: Request) -> None:
        self._engine = engine
        self._request = request
        self._tokens: list[int] = []  # with those of the prompt
        self._unsent: list[int] = []  # the last tokens, whose text might have begun a stop string
        self._has_gap = False

    async def mend(self, entries: list[Json]) -> None:
        """Fill in what the engine has lost."""
        if self._request.media_parts:  # Its own route takes no token ids beside an image.
            raise _cannot_score("after an image")
        self._tokens = await self._encode_prompt()
        for entry in entries:
            is_partial = await self._is_part_of_a_character(entry)
            if is_partial:
                self._tokens += await self._unreported_before(entry)
            if _is_lost(entry):
                entry |= await self._score(entry["id"], is_partial)
            self._tokens.append(entry["id"])
            self._unsent = [] if entry["bytes"] else [*self._unsent, entry["id"]]

    async def _is_part_of_a_character(self, entry: Json) -> bool:
        if entry["bytes"] and bytes(entry["bytes"]).isascii():
            return False
        return PART_OF_A_CHARACTER in await self._decode([entry["id"]])

    async def _unreported_before(self, entry: Json) -> list[int]:
        """Of a character that takes several tokens, the engine reports only the last. Find the others."""
        text = bytes(entry["bytes"]).decode(errors="replace").removeprefix(await self._decode(self._unsent))
        # Some tokenizers put a space before a text, so it must not come first.
        start = await self._encode("\n")
        tokens = (await self._encode("\n" + text))[len(start) :]
        self._has_gap |= tokens[-1:] != [entry["id"]]
        return tokens[:-1]

    async def _score(self, token: int, is_partial: bool) -> Json:
        """The token's log-probability and its alternatives, after the tokens so far."""
        wanted = self._request.fields["n_probs"]
        picked, listed = token, wanted
        if is_partial:  # The engine fails if that is all that it writes, so look among the alternatives.
            picked, listed = (await self._encode("\n"))[-1], MOST_ALTERNATIVES
        body = {
            "prompt": self._tokens,
            "n_predict": 1,
            "n_probs": listed,
            "temperature": 0,
            "logit_bias": [[picked, CERTAIN]],  # It reports probabilities from before the bias.
            "id_slot": self._request.fields.get("id_slot", -1),  # The others may be another key's.
        }
        (scored,) = await self._engine.ask("/completion", body, "completion_probabilities")
        found = [each for each in (scored, *scored["top_logprobs"]) if each["id"] == token]
        if self._has_gap or not found:
            raise _cannot_score("after a character that the model has split in an unusual way")
        return {"logprob": found[0]["logprob"], "top_logprobs": scored["top_logprobs"][:wanted]}

    async def _encode_prompt(self) -> list[int]:
        if self._request.is_chat:
            prompt = await self._engine.ask("/apply-template", dict(self._request.fields), "prompt")
        else:
            prompt = self._request.prompts[0]
        return await self._encode(prompt, add_special=True) if isinstance(prompt, str) else list(prompt)

    async def _encode(self, text: str, add_special: bool = False) -> list[int]:
        """With the engine's own tokenizer, which may differ from the gateway's."""
        return list(
            await self._engine.ask("/tokenize", {"content": text, "add_special": add_special}, "tokens")
        )

    async def _decode(self, tokens: list[int]) -> str:
        return str(await self._engine.ask("/detokenize", {"tokens": tokens}, "content"))


def _is_lost(entry: Json) -> bool:
    return not entry["top_logprobs"]


def _cannot_score(where: str) -> HttpError:
    message = f"While it speculates, this build of llamacpp loses the logprobs {where}. {NO_SPECULATION}"
    return HttpError(400, message, "unsupported_parameter", "logprobs")
