"""Requests that check a server's answers, time it, and fill its cache."""

import random
import statistics

import copying

from launcher.tuning.client import send

REPLY_TOKENS = 64
SHORT_PROMPT = 8
SPARE_TOKENS = 8  # for what a tokenizer or an engine adds to a prompt
SLOWEST_STEP_TOKENS = 256  # the fewest tokens of a prompt that an engine reads in one step
ROUNDS = 2  # The second meets the prefix cache, and kernels that are compiled.
DEADLINE = 3600


def check_answers(url):
    """Returns how many right answers a model that was taught to copy gave. A wrong one raises."""
    answers = copying.questions()
    bodies = [{"prompt": prompt, "max_tokens": copying.REPLY_TOKENS, "temperature": 0} for prompt in answers]
    for _ in range(ROUNDS):
        for answer, text in zip(answers.values(), send(url, bodies, DEADLINE).texts, strict=True):
            if text != answer:
                raise RuntimeError(f"It answered {text!r}, and the right answer is {answer!r}.")
    return ROUNDS * len(answers)


def run_load(url, plan):
    """Tokens a second for one client, for all at once and for a prompt; and the tokens that filled the cache."""
    dice, context, cache = random.Random(0), plan["context"], plan["cache_tokens"]
    clients = plan["concurrency"] * plan["data_parallel"]

    def send_digits(count, prompt_tokens, reply_tokens):
        # Random digits: each is one token, and no prompt is found in a prefix cache.
        prompts = ["".join(dice.choices("0123456789", k=prompt_tokens)) for _ in range(count)]
        bodies = [{"prompt": prompt, "max_tokens": reply_tokens, "temperature": 0} for prompt in prompts]
        return send(url, bodies, DEADLINE)

    def speed(count):
        timing = send_digits(count, SHORT_PROMPT, min(REPLY_TOKENS, context // 2))
        return timing.written / timing.seconds

    def prompt_speed():
        timing = send_digits(1, context - SPARE_TOKENS - 1, 1)
        return timing.read / timing.seconds

    # The first round of each may wait while the engine compiles a kernel for its sizes.
    one_client = statistics.median(speed(1) for _ in range(3))
    all_clients = max(speed(clients) for _ in range(ROUNDS))
    prompt = max(prompt_speed() for _ in range(ROUNDS))
    # Replies are long enough that the first is still running when the last prompt has been read.
    each = max(2, min(context, cache // plan["concurrency"]) - SPARE_TOKENS)
    reply = min(each // 2, cache // SLOWEST_STEP_TOKENS + SPARE_TOKENS)
    filling = send_digits(clients, each - reply, reply)
    return {
        "speed": round(one_client, 1),
        "speed_of_all": round(all_clients, 1),
        "prompt_speed": round(prompt, 1),
        "filled_tokens": filling.read + filling.written,
    }
