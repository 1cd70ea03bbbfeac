"""The latest responses, in memory, for `previous_response_id`."""

import json
from collections import OrderedDict, defaultdict
from typing import Any, NamedTuple

from launcher.backend.api import HttpError, Json
from launcher.units import MIB

STORE_BYTES = 32 * MIB  # for each key name
ALL_STORES_BYTES = 4 * STORE_BYTES


class _Turn(NamedTuple):
    """As JSON, so that its size is known."""

    previous: str | None
    items: bytes  # its own input and its output
    response: bytes

    @property
    def size(self) -> int:
        return len(self.items) + len(self.response)


class ResponseStore:
    """Each turn is kept once, and those that have gone unused for longest are dropped first."""

    def __init__(self, capacity: int = STORE_BYTES) -> None:
        self._turns: OrderedDict[str, _Turn] = OrderedDict()
        self._capacity = capacity
        self.size = 0

    def add(self, response: Json, items: list[Any]) -> None:
        encoded = (json.dumps(part).encode() for part in ([*items, *response["output"]], response))
        turn = _Turn(response["previous_response_id"], *encoded)
        if turn.size <= self._capacity // 2:  # One client's turn must not push out everyone's.
            self._turns[response["id"]] = turn
            self.size += turn.size
        while self.size > self._capacity:
            self.drop_oldest()

    def drop_oldest(self) -> None:
        self.remove(next(iter(self._turns)))

    def remove(self, response_id: str) -> None:
        self.size -= self._turn(response_id).size
        del self._turns[response_id]

    def response(self, response_id: str) -> Json:
        return dict(json.loads(self._turn(response_id).response))

    def output(self, response_id: str) -> list[Json]:
        """A response's items; none if it is not stored."""
        return self.response(response_id)["output"] if response_id in self._turns else []

    def history(self, response_id: str | None) -> list[Any]:
        """The items of this turn, after those of all before it."""
        turns = []
        while response_id is not None:
            turns.append(self._turn(response_id, 400))
            response_id = turns[-1].previous
        return [item for turn in reversed(turns) for item in json.loads(turn.items)]

    def _turn(self, response_id: str, status: int = 404) -> _Turn:
        if response_id not in self._turns:
            message = (
                f"The response {response_id[:80]} is not stored, or no longer. Send the whole conversation."
            )
            raise HttpError(status, message, "previous_response_not_found", "previous_response_id")
        self._turns.move_to_end(response_id)
        return self._turns[response_id]


class ResponseStores:
    """A store for each key name. When all together are too large, the largest gives way."""

    def __init__(self, capacity: int = ALL_STORES_BYTES) -> None:
        self._capacity = capacity
        self._stores: dict[str, ResponseStore] = defaultdict(ResponseStore)

    def of(self, key_name: str) -> ResponseStore:
        return self._stores[key_name]

    def add(self, key_name: str, response: Json, items: list[Any]) -> None:
        self.of(key_name).add(response, items)
        stores = self._stores.values()
        while sum(store.size for store in stores) > self._capacity:
            max(stores, key=lambda store: store.size).drop_oldest()
