"""The stage that sends llama-server the prompt that the model's template and tokenizer.json give.

A chat that needs none of the engine's parsers goes to its completions route, which takes token ids on every
build. Any other goes to its chat route as text, and with the ids for our own build.
"""

import asyncio
import re
from contextlib import aclosing
from dataclasses import replace

from launcher.backend import Markers, PromptTemplate, ReasoningParser, api
from launcher.backend.api import Delta, Events, HttpError, Request, Usage, edit_deltas, expand, parsed

from .build import RunningBuild
from .chat_template import wrapped_chat

ONLY_FOR_TOOLS = frozenset({"tools", "tool_choice", "parallel_tool_calls"})
ONLY_IN_CHATS = ONLY_FOR_TOOLS | {"messages", "chat_template_kwargs", "reasoning_effort", *api.PREFILL}
MOST_SHOWN_TOKENS = 512  # The engine looks each one up among all its special tokens, for each request.
LOOKS_SPECIAL = ("<|", "<\uff5c")  # The converter hides such a token, whatever the tokenizer says of it.
NOT_PARSED = re.compile("output that does not match the expected|Failed to parse input at pos")


class SendPrompt(api.BackendStage):
    def __init__(self, inner: api.Stage, engine: api.RunningEngine, build: RunningBuild) -> None:
        super().__init__(inner, engine)
        self._build = build
        rules = engine.rules
        jinja = rules.template.jinja if rules.template else ""
        self._markers = rules.thought_markers
        plain = sorted(text for text in rules.plain_markers if text.startswith(LOOKS_SPECIAL))
        self._always_shown = plain[:MOST_SHOWN_TOKENS]
        special = [text for text, id in rules.markers.items() if id not in rules.end_tokens]
        if build.guesses_end_tokens:  # It would print one of those at the end of the reply.
            around_thought = self._markers.opener + self._markers.closer if self._markers else ""
            special = [text for text in special if text in around_thought]
        self._shown_in_thoughts = sorted(special, key=lambda text: text not in jinja)[:MOST_SHOWN_TOKENS]
        self._drops_first_space: bool | None = None

    def __call__(self, request: Request) -> Events:
        template = self.engine.rules.template
        if not request.is_chat:
            return self._complete(request)
        if template is None:
            return self.inner(request)
        return self._chat(request, template)

    async def _complete(self, request: Request) -> Events:
        prompt = request.prompts[0]
        if isinstance(prompt, str) and self._build.reads_ids:
            adds_special = request.fields.get("add_special_tokens", True)
            prompt = await self.engine.encode(prompt, adds_special) or self._first_token()
        changed = request.changed(prompt=prompt, preserved_tokens=self._always_shown)
        async with aclosing(self.inner(changed)) as events:
            async for event in events:
                yield event

    def _first_token(self) -> list[int]:
        """What an empty prompt stands for."""
        rules = self.engine.rules
        named = rules.template.special_tokens if rules.template else {}
        texts = [named.get("bos_token", ""), named.get("eos_token", "")]
        return [*(rules.markers[text] for text in texts if text in rules.markers), *rules.end_tokens][:1]

    async def _chat(self, request: Request, template: PromptTemplate) -> Events:
        text = "" if request.media_parts else await self.engine.render(request)
        markers = self._markers
        if markers and markers.is_closed(text):
            markers = None
        may_call = request.offers_tools and not request.has_constraint
        is_all_answer = "structured_outputs" in request.fields and "continue_final_message" in request.fields
        needs_engine = may_call or request.media_parts or (self._build.parses_replies and not is_all_answer)
        if needs_engine or not self._build.reads_ids:
            has_answered = False
            try:
                async with aclosing(self.inner(await self._wrapped(request, template, text))) as events:
                    async for event in events:
                        has_answered = has_answered or any(map(_has_output, expand(event)))
                        yield event
                return
            except HttpError as error:
                # A model may write what its template does not lead one to expect. That text is its answer.
                can_repeat = text and self._build.reads_ids and not request.is_constrained
                if has_answered or not can_repeat or not NOT_PARSED.search(error.message):
                    raise
        async with aclosing(await self._as_completion(request, text, markers)) as events:
            async for event in events:
                yield event

    async def _wrapped(self, request: Request, template: PromptTemplate, text: str) -> Request:
        fields = dict(request.fields)
        if not request.offers_tools:
            fields = {name: value for name, value in fields.items() if name not in ONLY_FOR_TOOLS}
        with api.refusing_messages():
            fields |= await asyncio.to_thread(wrapped_chat, template, request.fields)
        # The engine's parser has dropped the white space around a thought, which only it can put back.
        is_exact = not (request.is_resumed and request.fields["messages"][-1].get("reasoning_content"))
        if text and is_exact:
            fields["prompt_tokens"] = await self.engine.encode(text, False)
        return replace(request, fields=fields)

    async def _as_completion(self, request: Request, text: str, markers: Markers | None) -> Events:
        fields = {name: value for name, value in request.fields.items() if name not in ONLY_IN_CHATS}
        fields["prompt"] = await self.engine.encode(text, False) or self._first_token()
        parser = None
        continues = bool(request.fields.get("continue_final_message"))
        if markers and not continues:
            parser = ReasoningParser(markers, markers.is_open(text))
        elif markers and request.is_resumed and not request.fields["messages"][-1]["content"]:
            parser = ReasoningParser(markers, is_open=True)
        shown = self._shown_in_thoughts if parser else self._always_shown
        if markers and parser and request.has_constraint:
            # A grammar may end at any token that the engine knows as an end.
            in_markers = [token for token in shown if token in markers.opener + markers.closer]
            shown = [*in_markers, *self._always_shown]
        fields["preserved_tokens"] = shown
        keeps_space = continues or request.has_constraint  # A grammar may have asked for it.
        drops_space = not keeps_space and await self._decoder_drops_first_space()
        return _as_chat(self.inner(replace(request, fields=fields)), request.streams, parser, drops_space)

    async def _decoder_drops_first_space(self) -> bool:
        """SentencePiece's does, since it puts a space before each text that it encodes."""
        if self._drops_first_space is None:
            first = await self.engine.encode("a", False)
            if self.engine.rules.tokenizer:
                both = await self.engine.encode("a b", False)
                self._drops_first_space = await self.engine.decode(both[len(first) :]) == "b"
            else:  # The engine's own decoder shows that space.
                self._drops_first_space = await self.engine.decode(first) == " a"
        return self._drops_first_space


def _has_output(event: Delta | Usage) -> bool:
    return isinstance(event, Delta) and bool(event.text or event.reasoning or event.calls)


async def _as_chat(
    events: Events, streams: bool, parser: ReasoningParser | None, drops_space: bool
) -> Events:
    """A completion's events as those of a chat."""
    async with aclosing(parsed(events)) as source:
        async for event in source:
            event.envelope["object"] = "chat.completion.chunk" if streams else "chat.completion"
            if isinstance(event, Delta):
                event.choice.pop("text", None)
                if drops_space and event.text:
                    event.text = event.text.removeprefix(" ")
                    drops_space = False
                if parser:
                    event.reasoning, event.text = parser.add(event.text, bool(event.finish_reason))
            yield event


class DropEcho(api.BackendStage):
    """The chat route repeats a continued message in its reply. Some builds do so only if asked to."""

    def __call__(self, request: Request) -> Events:
        if not request.fields.get("continue_final_message"):
            return self.inner(request)
        begun = request.fields["messages"][-1]
        content = begun.get("content") or ""
        if isinstance(content, list):
            content = "\n\n".join(part.get("text", "") for part in content)
        text = _Echo(content)
        thought = _Echo(begun.get("reasoning_content") or "")

        def drop(delta: Delta) -> None:
            delta.text = text.without(delta.text)
            delta.reasoning = thought.without(delta.reasoning)

        return edit_deltas(self.inner(request.changed(echo=True)), drop)


class _Echo:
    """Removes a text from the start of a reply. The engine's parser may have dropped white space from it."""

    def __init__(self, text: str) -> None:
        self._words = text.strip()
        self._after = text[len(text.rstrip()) :]

    def without(self, piece: str) -> str:
        if not piece:
            return piece
        if self._words:
            words = self._words
            self._words = ""
            if not piece.lstrip().startswith(words):
                self._after = ""
                return piece
            return self.without(piece.lstrip().removeprefix(words))
        after = self._after
        self._after = ""
        return piece.removeprefix(after)
