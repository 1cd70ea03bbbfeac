"""The sanity check of a model that embeds or reranks: it must go by meaning.

Random weights see little but shared words and length. So the wrong text begins as the first one does, and a
reranker's right text is sometimes the longer one, and sometimes the shorter.
"""

# ruff: noqa: RUF001 (Chinese has its own punctuation)

import asyncio
from typing import NamedTuple

from launcher.backend.api import HttpError
from launcher.gateway.engine_client import EngineClient
from launcher.gateway.pooling.client import PoolingClient
from launcher.gateway.pooling.fields import choose_prompt
from launcher.gateway.pooling.lengths import Limit
from launcher.gateway.pooling.vectors import cosine
from launcher.gateway.tokens import Tokenizer
from launcher.gateway.traffic import Traffic
from launcher.gateway.upstream import Upstream


class Trial(NamedTuple):
    text: str
    right: str
    wrong: str


# A model has to pass in one language only.
PARAPHRASES = (
    (
        Trial(
            "The doctor treated the sick child.",
            "A physician cared for an ill kid in hospital.",
            "The bank raised the interest rate.",
        ),
        Trial(
            "The dog chased the cat.",
            "A puppy was running after a small kitten.",
            "The court changed the law.",
        ),
        Trial("She bought a new car.", "The woman has just purchased an automobile.", "She sang a new song."),
    ),
    (
        Trial("他的医生治好了病。", "大夫给患者开药做手术，让人恢复健康。", "他的银行提高了利率。"),
        Trial("那只狗在追一只猫。", "小犬跟着猫咪到处跑来跑去。", "那只股票在一直跌。"),
        Trial("她买了一辆新车。", "这位女士最近购入了小汽车。", "她唱了一首新歌。"),
    ),
)
QUESTIONS = (
    (
        Trial(
            "What is the capital of France?",
            "Paris has been France's capital city for many centuries.",
            "What is the price of milk?",
        ),
        Trial(
            "How do bees make honey?",
            "Honey comes from nectar, which a bee collects and dries in its hive.",
            "How do banks make money?",
        ),
        Trial(
            "Who wrote Hamlet?",
            "Shakespeare wrote Hamlet.",
            "Who ate the lunch that I had left on the kitchen table this morning?",
        ),
    ),
    (
        Trial("法国的首都是哪里？", "巴黎作为法国首都，已经有很多年历史了。", "你们的牛奶是哪里买的？"),
        Trial("蜜蜂是怎么酿蜜的？", "蜂蜜来自花蜜，由工蜂采集后在蜂巢里酿成。", "银行是怎么赚钱的？"),
        Trial("谁写了红楼梦？", "曹雪芹写了红楼梦。", "谁吃了我今天早上放在厨房桌子上的那份午饭？"),
    ),
)


def find_pooling_doubts(upstream: Upstream, timeout: float) -> list[str]:
    """What the model failed at, asked as a client would. Raises HttpError if there is no usable answer."""

    async def check() -> list[str]:
        client = EngineClient(upstream, Traffic())
        try:
            pooler = PoolingClient(client, Tokenizer(client, {}))
            return await asyncio.wait_for(_doubts(pooler, upstream), timeout)
        except asyncio.TimeoutError:
            raise HttpError(504, f"no reply in {timeout:g} s") from None
        finally:
            await client.close(HttpError(503, "The check is over."))

    return asyncio.run(check())


async def _doubts(pooler: PoolingClient, upstream: Upstream) -> list[str]:
    languages, judge = (PARAPHRASES, _compare) if upstream.task == "embed" else (QUESTIONS, _rank)
    limit, first = Limit.of(upstream, -1 if upstream.pooling else None), list[str]()
    for trials in languages:
        doubts = []
        for trial in trials:
            right, wrong = await judge(pooler, trial, limit)
            if right <= wrong:
                scores = f"it gave {trial.wrong!r} {wrong:.3g}, and {trial.right!r} only {right:.3g}"
                doubts.append(f"for {trial.text!r}, {scores}")
        if not doubts:
            return []
        first = first or doubts
    return first


async def _compare(pooler: PoolingClient, trial: Trial, limit: Limit) -> list[float]:
    text, *others = (await pooler.embed(trial, choose_prompt(pooler.pooling), limit)).values
    expected = pooler.pooling.dimensions or len(text)
    if sizes := {len(vector) for vector in (text, *others)} - {expected}:
        raise HttpError(502, f"its vectors have {min(sizes)} dimensions, and the model's have {expected}")
    return [cosine(text, other) for other in others]


async def _rank(pooler: PoolingClient, trial: Trial, limit: Limit) -> list[float]:
    return (await pooler.rerank(trial.text, trial[1:], limit)).values
