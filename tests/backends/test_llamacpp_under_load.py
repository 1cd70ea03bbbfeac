"""Our build of llama.cpp gives a short request the same text, whatever runs beside it."""

from concurrent.futures import ThreadPoolExecutor

from support.commands import Server
from support.engines import WITH_ENGINES

TOPICS = ("the sea", "a railway", "bread", "volcanoes", "chess", "the moon", "bees", "a library")


def test_other_clients_do_not_change_a_greedy_reply(as_gguf, smollm):
    prompts = [f"{form} {topic}." for form in ("Tell me what you know of", "Describe") for topic in TOPICS]
    with Server(
        as_gguf(smollm, "--quantize", "8bit"), "--cache-tokens", 2048, "--context", 1024, env=WITH_ENGINES
    ) as server:

        def ask(prompt):
            return server.answer(messages=[{"role": "user", "content": prompt}], max_tokens=24)

        alone = list(map(ask, prompts))
        with ThreadPoolExecutor(8) as clients:
            assert list(clients.map(ask, reversed(prompts))) == alone[::-1]
