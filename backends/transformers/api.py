"""How the routes of our own worker differ from OpenAI's. MII runs behind the same routes."""

from launcher.backend import Api, Job, TokenRoutes
from launcher.backend.api import ALL_SAMPLING

from .. import common

WORKER_API = Api(
    extensions=frozenset(
        """guided_choice guided_regex guided_grammar constrained_completions chat_template_kwargs
        continue_final_message ignore_eos stop_token_ids add_special_tokens cache_salt""".split()
    ),
    sampling=ALL_SAMPLING,
    joins_tools_and_schema=True,
    strict_tools="all",
    token_routes=TokenRoutes(),
    separates_caches="always",
)


def api_for(job: Job) -> Api:
    return common.with_tools_if(WORKER_API, job.model.shows_tools and bool(job.model.tool_format))
