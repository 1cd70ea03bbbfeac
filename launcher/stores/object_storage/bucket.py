"""One opened bucket, as each cloud's store hands it to the client."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from obstore.store import ObjectStore

SIGNATURE_LIFETIME = timedelta(minutes=5)


@dataclass(frozen=True)
class Bucket:
    objects: "ObjectStore"
    is_anonymous: bool  # No credentials were found.
    # Gives the URL for a HEAD request, if an object's headers say more about its hash than its ETag does.
    head_url: Callable[[str], str] | None = None
