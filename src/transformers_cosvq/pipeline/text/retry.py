"""Retries of Hub operations after transient failures, on the schedule of `huggingface_hub.http_backoff`.

That function covers one request, but neither `HfApi` calls nor a streamed response body.
"""

import logging
import time
from collections.abc import Callable, Iterator

from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError

from ...runtime.terminal import get_first_line

logger = logging.getLogger(__name__)

_RETRY_DELAYS_SECONDS = (1, 2, 4, 8, 8)
# An attempt can take a whole timeout, or include the library's retries, so elapsed time is limited too.
_RETRY_TIMEOUT_SECONDS = 20
_TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)


def call_with_retries[T](operation: Callable[[], T], *, has_connected: bool = False) -> T:
    """Call `operation` until it succeeds, fails permanently or has used its retries.

    Unless `has_connected`, a failure to connect is retried at most once: the Hub is probably unreachable.
    """
    retry_count, deadline = 0, None
    while True:
        try:
            return operation()
        except Exception as error:
            deadline = deadline or time.monotonic() + _RETRY_TIMEOUT_SECONDS
            if retry_count >= _get_max_retries(error, has_connected) or time.monotonic() > deadline:
                raise
            delay = _RETRY_DELAYS_SECONDS[retry_count]
            logger.info("A Hub request failed (%s); retrying in %d s.", get_first_line(error), delay)
        time.sleep(delay)
        retry_count += 1


def is_transport_error(error: BaseException) -> bool:
    return "TransportError" in _get_class_names(error)


def _get_max_retries(error: BaseException, has_connected: bool) -> int:
    if constants.HF_HUB_OFFLINE:
        return 0
    max_retries = len(_RETRY_DELAYS_SECONDS)
    causes = list(_iterate_causes(error))
    for cause in causes:
        if isinstance(cause, HfHubHTTPError):
            return max_retries if cause.response.status_code in _TRANSIENT_STATUS_CODES else 0
        if is_transport_error(cause):
            class_names = _get_class_names(cause)
            if has_connected or class_names.isdisjoint({"ConnectError", "ConnectTimeout", "ProxyError"}):
                return max_retries
            return 0 if "ConnectTimeout" in class_names else 1
    # `datasets` replaces some transport errors with a ConnectionError that has no cause.
    return int(isinstance(error, ConnectionError))


def _get_class_names(error: BaseException) -> set[str]:
    """Classes are compared by name, because huggingface_hub 1.x uses httpx and 2.x uses httpx2."""
    return {base.__name__ for base in type(error).__mro__}


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    visited = set()
    while error is not None and id(error) not in visited:
        visited.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
