"""A seekable file on the Hub with a download limit.

`HfFileSystem` cannot enforce one: if a server ignores `Range`, it downloads the whole file for every read.
"""

import io
from functools import partial
from http import HTTPStatus

from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

from .retry import call_with_retries, is_transport_error

_TIMEOUT_SECONDS = 30


class DownloadLimitError(OSError):
    """The read would exceed the download limit, so no request was sent."""


class RangeNotSupportedError(OSError):
    """The server answers a range request with the whole file."""


class RemoteFile(io.RawIOBase):
    """Reads `url`, a file of `size` bytes, by range requests for at most `remaining_bytes` in total."""

    def __init__(self, url: str, size: int, remaining_bytes: int, *, has_connected: bool = True) -> None:
        self.url, self.size, self.remaining_bytes = url, size, remaining_bytes
        self.position, self.has_connected = 0, has_connected

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.size}[whence]
        return self.position

    def read(self, size: int = -1) -> bytes:
        end = self.size if size < 0 else min(self.size, self.position + size)
        byte_count = max(0, end - self.position)
        if byte_count > self.remaining_bytes:
            raise DownloadLimitError(
                f"{self.url}: reading {byte_count} bytes exceeds the {self.remaining_bytes} remaining"
            )
        self.remaining_bytes -= byte_count
        chunks: list[bytes] = []
        while self.position < end:
            call_with_retries(partial(self._download, end, chunks), has_connected=self.has_connected)
        return b"".join(chunks)

    def _download(self, end: int, chunks: list[bytes]) -> None:
        """Append the bytes from `position` to `end` to `chunks`, or as many as arrive before a disconnect."""
        start = self.position
        try:
            # The library handles only rate limits here, because it reads their reset time from the headers.
            with http_stream_backoff(
                "GET",
                self.url,
                headers=build_hf_headers() | {"Range": f"bytes={start}-{end - 1}"},
                timeout=_TIMEOUT_SECONDS,
                retry_on_exceptions=(),
                retry_on_status_codes=HTTPStatus.TOO_MANY_REQUESTS,
            ) as response:
                hf_raise_for_status(response)
                if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                    raise RangeNotSupportedError(f"{self.url}: the server ignores range requests")
                for chunk in response.iter_bytes():
                    chunks.append(chunk)
                    self.position += len(chunk)
        except Exception as error:
            if self.position == start or not is_transport_error(error):
                raise
        if not start < self.position <= end:
            raise OSError(f"{self.url}: requested {end - start} bytes, received {self.position - start}")
