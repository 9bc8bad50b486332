"""Asking Hugging Face about a model, and reading its answer or the disk's.

transformers words most of these failures alike, and drops some, so the hub is asked directly.
"""

import errno
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from course_lib.models.model_files import CONFIGS

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_NO_WRITING = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)
RETRY_SECONDS = 1.0
ON_WINDOWS = os.name == "nt"


class NotTheHub(Exception):
    """An answer with none of the hub's headers."""


def cached_folder(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = [try_to_load_from_cache(name, file) for file in CONFIGS]
    except (OSError, ValueError):
        return None
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def first_on_hub(name: str, files: tuple[str, ...]) -> str | None:
    """The first of `files` that the model has. It never answers from the cache."""
    from huggingface_hub import errors

    for file in files:
        try:
            if _metadata(name, file).commit_hash is None:
                raise NotTheHub
        except errors.EntryNotFoundError:
            continue
        return file
    return None


def _metadata(name: str, file: str) -> Any:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        return get_hf_file_metadata(hf_hub_url(name, file))
    except Exception as error:
        if not (_is_of_transport(error) or _status(error) >= 500):
            raise
    time.sleep(RETRY_SECONDS)  # once: the hub's own retries take half a minute to give up
    return get_hf_file_metadata(hf_hub_url(name, file))


def hub_fault(name: str, failure: BaseException) -> str | None:
    from huggingface_hub import constants, errors

    host = urlsplit(constants.ENDPOINT).hostname
    for error in causes(failure):
        status, response = _status(error), getattr(error, "response", None)
        has_token = bool(response and "authorization" in response.request.headers)
        # The hub gives its reason in this header. A proxy's 401 has none.
        is_unknown_user = status == 401 and response and "x-error-message" in response.headers
        if isinstance(error, errors.OfflineModeIsEnabled):
            return (
                "It is not in the cache, or not all of it, and offline mode forbids a download. "
                "Unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE."
            )
        if isinstance(error, errors.GatedRepoError):  # a kind of RepositoryNotFoundError
            page = f"https://huggingface.co/{name}"
            if has_token:
                return f"It is gated, and your token has no access. Accept its terms at {page}."
            return f"It is gated. Accept its terms at {page}, then run `hf auth login`."
        if is_unknown_user and has_token:
            return (
                "Hugging Face refused your token. Fix or unset HF_TOKEN, or run `hf auth login` "
                "or `hf auth logout`."
            )
        if is_unknown_user or isinstance(error, errors.RepositoryNotFoundError):
            private = "your token cannot see it" if has_token else "it needs `hf auth login`"
            return (
                "Hugging Face shows no model of that name, and there is no such folder here. "
                f"Check the spelling. A private model gets the same answer, if {private}."
            )
        if isinstance(error, errors.DisabledRepoError):
            return "Hugging Face has disabled it."
        if status == 429:
            return f"{host} is limiting your requests (429). Try again later."
        if status >= 500:
            return f"{host}, or a proxy before it, is failing ({status}). Try again later."
        if isinstance(error, NotTheHub):
            return (
                f"The network gave an answer for {host} that is not Hugging Face's. Look for a "
                "Wi-Fi sign-in page, a proxy, or a wrong HF_ENDPOINT."
            )
        if _is_of_transport(error):
            return (
                f"The network failed on the way to {host} ({type(error).__name__}: {error}). "
                "Check the connection, and set HTTPS_PROXY if you need one."
            )
    return None


def disk_fault(failure: BaseException) -> str | None:
    """Of the cache, during a download."""
    from huggingface_hub import constants

    cache = constants.HF_HUB_CACHE
    for error in causes(failure):
        number = error_number(error)
        if number in _NO_ROOM:
            return f"The disk that holds {cache} is full. Make room, or set HF_HOME to another."
        # A firewall also says "permission denied", but names no file.
        if number in _NO_WRITING and (path := getattr(error, "filename", None)):
            return (
                f"The disk does not let the cache be written, at {path} ({os.strerror(number)}). "
                "Set HF_HOME to a folder of your own."
            )
    return None


def error_number(error: BaseException) -> int | None:
    """The weights' downloader and writer are in Rust, and give the number only in their text."""
    if isinstance(error, OSError) and error.errno:
        return error.errno
    found = re.search(r"\(os error (\d+)\)", str(error))
    if found and ON_WINDOWS:  # where the numbers are Windows' own
        return OSError(0, "", None, int(found[1])).errno
    return int(found[1]) if found else None


def causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)


def _is_of_transport(error: BaseException) -> bool:
    # By name, since the hub's client is httpx in its version 1 and httpx2 in its version 2.
    return any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
