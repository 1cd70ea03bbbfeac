"""A model's files on the Hub, read in ranges; or in the Hub cache, when there is no network."""

import io
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import TimeoutError as NoAnswer
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from launcher.errors import StokerError
from launcher.files import digest
from launcher.models.model import Origin
from launcher.models.reference import hub_cache
from launcher.models.source import Source
from launcher.process.probe import in_background
from launcher.units import KIB

TIMEOUT = 20
TIMEOUT_WHEN_CACHED = 3
READ_AHEAD = 32 * KIB


class HubSource(Source):
    is_folder = False

    def __init__(
        self,
        text: str,
        repo: str,
        revision: str,
        commit: str,
        sizes: Mapping[str, int],
        blobs: Mapping[str, str],
    ) -> None:
        super().__init__(text, repo, _storage(repo) / "snapshots" / commit, sizes)
        self.revision = revision
        self.commit = commit
        self.blobs = blobs

    def is_on_disk(self, name: str) -> bool:
        return self._cached(name) is not None

    def open(self, name: str) -> BinaryIO:
        if path := self._cached(name):
            return open(path, "rb")
        return io.BufferedReader(_RemoteFile(self.name, name, self.commit, self.sizes[name]), READ_AHEAD)

    def damaged(self, what: str, cause: str = "weights-corrupt") -> StokerError:
        fix = f"Delete {_storage(self.name)} and try again with the network on; or try another --revision."
        return StokerError(cause, f"{self.name}: {what}.", fix)

    def origin(self, files: Mapping[str, str]) -> Origin:
        missing = tuple(name for name in files.values() if not (self.folder / name).exists())
        origin = Origin(
            self.reference, self.name, self.folder, files, digest(self.commit, self.folder, files)
        )
        return replace(
            origin,
            repo=self.name,
            revision=self.revision,
            commit=self.commit,
            missing=missing,
            download_bytes=sum(self.sizes[name] for name in missing if not self.is_on_disk(name)),
            with_byte_order_mark=self._with_byte_order_mark(files),
        )

    def _cached(self, name: str) -> Path | None:
        # A new commit usually shares its large files with the one before.
        places = (self.folder / name, _storage(self.name) / "blobs" / self.blobs.get(name, ""))
        return next((path for path in places if path.is_file()), None)


def open_repo(text: str, repo: str, revision: str | None, offline: bool) -> HubSource:
    revision = revision or "main"
    cached = _from_cache(text, repo, revision)
    if offline or constants.HF_HUB_OFFLINE:
        if cached:
            return cached
        fix = f"Run `serve prepare {repo}` once without --offline and HF_HUB_OFFLINE."
        raise StokerError("hub-unreachable", f"{repo} is not in the Hub cache, and the network is off.", fix)
    try:
        with hub_errors(repo, revision):
            listing = in_background(partial(_from_hub, text, repo, revision))
            return listing.result(TIMEOUT_WHEN_CACHED if cached else TIMEOUT)
    except StokerError:
        if cached:
            return cached
        raise


@contextmanager
def hub_errors(repo: str, revision: str) -> Iterator[None]:
    """Say what each of the Hub's failures means."""
    token_advice = "set HF_TOKEN to a token that may read it"
    try:
        yield
    except errors.GatedRepoError as error:
        fix = f"Accept its terms at {constants.ENDPOINT}/{repo}, and {token_advice}."
        raise StokerError("model-gated", f"{repo} is gated.", fix) from error
    except errors.RevisionNotFoundError as error:
        fix = "Give --revision a branch, tag or commit that exists."
        raise StokerError("model-not-found", f"{repo} has no revision {revision}.", fix) from error
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 404
        if status not in (400, 401, 403, 404):
            raise _unreachable(f"it answered {status}") from error
        wanted = "model" if revision == "main" else f"model at revision {revision}"
        message = (
            f"There is no folder {repo} here, and the Hub shows no such {wanted} (it answered {status})."
        )
        fix = f"Check the spelling. If the model is private, {token_advice}."
        raise StokerError("model-not-found", message, fix) from error
    except NoAnswer as error:
        raise _unreachable("it did not answer in time") from error
    except StokerError:
        raise
    except Exception as error:  # The HTTP library, and so its error types, varies with the Hub's release.
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            raise
        raise _unreachable(str(error).split("\n")[0] or type(error).__name__) from error


def _unreachable(why: str) -> StokerError:
    return StokerError("hub-unreachable", f"Cannot reach the Hub at {constants.ENDPOINT}: {why}.")


def _storage(repo: str) -> Path:
    return hub_cache() / f"models--{repo.replace('/', '--')}"


def _from_cache(text: str, repo: str, revision: str) -> HubSource | None:
    ref = _storage(repo) / "refs" / revision
    commit = ref.read_text().strip() if os.path.isfile(ref) else revision
    snapshot = _storage(repo) / "snapshots" / commit
    sizes = {
        str(path.relative_to(snapshot)): path.stat().st_size for path in snapshot.rglob("*") if path.is_file()
    }
    has_weights = any(name.endswith((".safetensors", ".bin", ".pt", ".pth", ".gguf")) for name in sizes)
    return HubSource(text, repo, revision, commit, sizes, {}) if has_weights else None


def _from_hub(text: str, repo: str, revision: str) -> HubSource:
    api = hub.HfApi()
    commit = str(api.model_info(repo, revision=revision, expand=["sha"], timeout=TIMEOUT).sha)
    tree = api.list_repo_tree(repo, revision=commit, recursive=True)
    files = [entry for entry in tree if isinstance(entry, hub.RepoFile)]
    blobs = {file.path: file.lfs.sha256 if file.lfs else file.blob_id for file in files}
    return HubSource(text, repo, revision, commit, {file.path: file.size for file in files}, blobs)


class _RemoteFile(io.RawIOBase):
    def __init__(self, repo: str, name: str, commit: str, length: int) -> None:
        self._repo, self._commit, self._length = repo, commit, length
        self._url = hub.hf_hub_url(repo, name, revision=commit)
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._length)[whence]
        return self._position

    def readall(self) -> bytes:
        return self._fetch(self._length)

    def readinto(self, buffer: Any) -> int:
        data = self._fetch(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _fetch(self, amount: int) -> bytes:
        start, end = self._position, min(self._position + amount, self._length)
        if start >= end:
            return b""
        headers = {**build_hf_headers(), "Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        data = bytearray()
        with (
            hub_errors(self._repo, self._commit),
            hub.get_session().stream(
                "GET", self._url, headers=headers, timeout=TIMEOUT, follow_redirects=True
            ) as reply,
        ):
            hf_raise_for_status(reply)
            # A mirror that ignores ranges sends the whole file, of which only the start is worth taking.
            skip = 0 if reply.status_code == 206 else start
            if skip > 8 * READ_AHEAD:
                raise StokerError("no-ranges", "The Hub does not send parts of files.")
            for chunk in reply.iter_bytes():
                data += chunk
                if len(data) >= skip + end - start and reply.status_code != 206:
                    break
        wanted = bytes(data[skip : skip + end - start])
        self._position += len(wanted)
        return wanted
