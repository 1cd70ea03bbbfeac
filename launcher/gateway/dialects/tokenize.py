"""/tokenize and /detokenize, for the clients of vLLM and of llama.cpp alike."""

from aiohttp import web

from launcher.backend.api import HttpError
from launcher.gateway.checks.media import check_content
from launcher.gateway.checks.schema import validate
from launcher.gateway.dialects.openai_tools import with_functions_only
from launcher.gateway.routing import exchange_for

routes = web.RouteTableDef()


@routes.post("/tokenize")
async def tokenize(request: web.Request) -> web.Response:
    async with exchange_for(request, task=None) as exchange:
        body = exchange.body
        pipeline = exchange.pipeline
        if "messages" in body:
            exchange.proxy.require_task("generate")
            tokens = await pipeline.tokenizer.encode_chat(
                await exchange.parse_request(with_functions_only(body)[0])
            )
        else:
            # Each spelling has its own engine's default.
            text = body.get("prompt", body.get("content"))
            adds_special = body.get("add_special_tokens", body.get("add_special", "prompt" in body))
            if not isinstance(text, str) or not isinstance(adds_special, bool):
                raise HttpError(400, "Send messages, or text as prompt; add_special_tokens is true or false.")
            check_content({"prompt": text}, pipeline.upstream, may_fetch=False)
            tokens = await pipeline.tokenizer.encode(text, adds_special)
    return web.json_response(
        {"tokens": tokens, "count": len(tokens), "max_model_len": pipeline.upstream.context}
    )


@routes.post("/detokenize")
async def detokenize(request: web.Request) -> web.Response:
    async with exchange_for(request, task=None) as exchange:
        fields = {"tokens": exchange.body.get("tokens")}
        check_content(fields, exchange.pipeline.upstream, may_fetch=False)
        validate(fields)
        text = await exchange.pipeline.tokenizer.decode(exchange.body["tokens"])
    return web.json_response({"prompt": text, "content": text})
