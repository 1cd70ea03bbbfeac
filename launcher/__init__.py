"""Stoker: one command from a language model to a server that has already answered.

What is listed here, and the backend protocol in `launcher.backend`, is the public surface.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from launcher.api import Plan, Server, plan, serve
    from launcher.errors import StokerError
else:

    def __getattr__(name: str) -> object:
        """Nothing is imported until it is used: the command must first be ready for Ctrl-C."""
        if name not in __all__:
            raise AttributeError(f"module 'launcher' has no attribute {name!r}")
        from launcher import api

        return getattr(api, name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]


__all__ = ["Plan", "Server", "StokerError", "plan", "serve"]
