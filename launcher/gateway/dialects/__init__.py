"""The APIs that clients speak. Each parses its requests, renders its replies and words its errors."""

from aiohttp import web

from launcher.gateway.dialects import embeddings, messages, openai, rerank, responses, tgi, tokenize
from launcher.gateway.errors import HttpError

ROUTES = [
    *openai.routes,
    *embeddings.routes,
    *rerank.routes,
    *responses.routes,
    *messages.routes,
    *tgi.routes,
    *tokenize.routes,
]
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


def error_response(path: str, error: HttpError) -> web.Response:
    if path in tgi.PATHS:
        status, document = tgi.word_error(error)
    else:
        word_error = messages.word_error if path.startswith(messages.PATH) else openai.word_error
        status, document = error.status, word_error(error)
    return web.json_response(document, status=status, headers=HEADERS.get(status))
