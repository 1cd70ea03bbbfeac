"""Requests to the Hub, and what each of its failures means."""

from collections.abc import Iterator
from contextlib import contextmanager

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    httpx,
    parse_ratelimit_headers,
)

from launcher.errors import StokerError
from launcher.models.origin import RemoteFile, Snapshot
from launcher.stores.huggingface.hub_cache import describe_blob
from launcher.stores.store_client import (
    TIMEOUT,
    RangeReply,
    Retry,
    StoreClient,
    StoreUnavailable,
    retry_after,
)

ENDPOINT = constants.ENDPOINT
MOST_LISTED = 30
OTHER_RUNTIMES = {"mlx", "onnx", "openvino", "coreml", "exl2", "exl3", "mlc-llm"}  # as the Hub's tags
TOKEN_ADVICE = "set HF_TOKEN to a token that may read it"


class HubClient(StoreClient):
    def list_files(self, name: str, branch: str) -> tuple[str, dict[str, RemoteFile]]:
        api = hub.HfApi()
        files = {}
        with self._translate_errors(name, branch):
            commit = str(api.model_info(name, revision=branch, expand=["sha"], timeout=TIMEOUT).sha)
            # By branch, since some mirrors list a commit only in part, or not at all.
            # If the branch moves between the two requests, the download's hash check notices.
            for entry in api.list_repo_tree(name, revision=branch, recursive=True):
                if isinstance(entry, hub.RepoFile):
                    blob = entry.lfs.sha256 if entry.lfs else entry.blob_id
                    if not blob:
                        raise ValueError(f"it lists {entry.path} without a checksum")
                    files[entry.path] = describe_blob(entry.size, blob)
        return commit, files

    @contextmanager
    def read_range(self, snapshot: Snapshot, path: str, span: range | None) -> Iterator[RangeReply]:
        with self._translate_errors(snapshot.name, snapshot.revision):
            headers = {**build_hf_headers(), "Accept-Encoding": "identity"}
            if span:
                headers["Range"] = f"bytes={span.start}-{span.stop - 1}"
            url = hub.hf_hub_url(snapshot.name, path, revision=snapshot.revision)
            session = hub.get_session()
            with session.stream("GET", url, headers=headers, timeout=TIMEOUT, follow_redirects=True) as reply:
                hf_raise_for_status(reply)
                yield RangeReply(reply.iter_bytes(), is_whole_file=reply.status_code != 206)

    def find_quantizations(self, name: str, owner: str | None) -> list[str]:
        tag = f"base_model:quantized:{name}"
        listed = hub.HfApi().list_models(filter=tag, author=owner, sort="downloads", limit=MOST_LISTED)
        return [entry.id for entry in listed if not OTHER_RUNTIMES & set(entry.tags or ())]

    @contextmanager
    def _translate_errors(self, repo: str, revision: str) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError as error:
            fix = f"Accept its terms at {ENDPOINT}/{repo}, and {TOKEN_ADVICE}."
            raise StokerError("model-gated", f"{repo} is gated.", fix) from error
        except errors.RevisionNotFoundError as error:
            fix = "Give --revision a branch, tag or commit that exists."
            raise StokerError("model-not-found", f"{repo} has no revision {revision}.", fix) from error
        except errors.HFValidationError as error:
            raise _not_found(repo, revision, 404) from error
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if status in (400, 401, 403, 404):
                raise _not_found(repo, revision, status) from error
            retry: Retry = "always" if status in (408, 429) or status >= 500 else "never"
            fix_for_limit = (
                "Try again later, or set HF_TOKEN, which raises the limit." if status == 429 else None
            )
            pause = _asked_pause(error)
            raise StoreUnavailable(self, f"it answered {status}", retry, pause, fix_for_limit) from error
        except (httpx.ReadError, httpx.RemoteProtocolError) as error:  # A reply was cut off.
            raise StoreUnavailable(self, _first_line(error), "always") from error
        except (httpx.TransportError, ConnectionError) as error:
            raise StoreUnavailable(self, _first_line(error), "in a download") from error
        except Exception as error:  # A proxy's login page, say, is not the JSON that the library expects.
            is_from_the_disk = isinstance(error, OSError) and error.errno
            if isinstance(error, StokerError) or is_from_the_disk:
                raise
            raise StoreUnavailable(self, _first_line(error), "never") from error


def _not_found(repo: str, revision: str, status: int) -> StokerError:
    wanted = "model" if revision == "main" else f"model at revision {revision}"
    message = f"There is no folder {repo} here, and the Hub shows no such {wanted} (it answered {status})."
    return StokerError(
        "model-not-found", message, f"Check the spelling. If the model is private, {TOKEN_ADVICE}."
    )


def _first_line(error: Exception) -> str:
    return str(error).split("\n")[0].rstrip(".") or type(error).__name__


def _asked_pause(error: errors.HfHubHTTPError) -> int:
    """Seconds to wait. Mirrors and proxies send Retry-After, and the Hub itself sends RateLimit."""
    headers = error.response.headers
    limit = parse_ratelimit_headers(headers)
    if limit and not limit.remaining and "Retry-After" not in headers:
        return limit.reset_in_seconds
    return retry_after(headers.get("Retry-After", ""))
