"""A bucket or a mounted drive, through four calls: put, read, list and delete.

Nothing is overwritten, renamed, linked or locked, so any store will do. It needs no torch.
"""

import io
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from trainloop import secrets
from trainloop.checkpoint import files
from trainloop.config import url_scheme
from trainloop.errors import SaveError, UsageError

T = TypeVar("T")
# A store limits the speed of each connection.
CONNECTIONS, PART_BYTES = 22, 6 * 2**20
_MAX_S3_PARTS = 10_000
_SECONDS_BEFORE_RETRIES = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 2)
# For a server that never answers, where each try lasts until the client's timeout.
_SECONDS_FOR_RETRIES = 25
# `Store` retries by itself. Each part has a checksum, so no SHA-256 of it is needed without TLS.
_S3_CONFIG = {
    "max_pool_connections": 2 * CONNECTIONS,
    "retries": {"total_max_attempts": 1},
    "s3": {"payload_signing_enabled": False},
}
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure"}


class StoreError(SaveError):
    """A call has failed for good, or each time that it was tried. It is never damage."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


class Span(NamedTuple):
    """A stretch of an open file. It stays readable if the file is pruned meanwhile."""

    descriptor: int
    start: int
    size: int

    def read(self) -> bytes:
        return os.pread(self.descriptor, self.size, self.start)

    def parts(self, size: int = PART_BYTES) -> Iterator["Span"]:
        for offset in range(0, self.size, size):
            yield Span(self.descriptor, self.start + offset, min(size, self.size - offset))


class _Reader(io.RawIOBase):
    """A span as a file. As bytes, it would be in memory three times on its way to the socket."""

    def __init__(self, span: Span) -> None:
        self._span, self._place = span, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._span.size)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer)[: max(0, self._span.size - self._place)]
        count = os.preadv(self._span.descriptor, [target], self._span.start + self._place)
        self._place += count
        return count


def side_by_side(function: Callable[..., T], *arguments: Iterable[Any]) -> list[T]:
    """Like `map`, with a thread for each connection. An error drops what has not begun."""
    with ThreadPoolExecutor(CONNECTIONS, thread_name_prefix="trainloop-transfer") as pool:
        return list(pool.map(function, *arguments))


class Store:
    """The keys under one URL. Each call is tried again for some seconds, and then a StoreError."""

    # Whether writes may arrive late and out of order, and listings may be stale.
    is_mount = False

    def __init__(self, fs: Any, root: str, label: str) -> None:
        """`label` is the URL or path for messages, without any password."""
        self._fs, self._root, self.label = fs, root.rstrip("/"), label

    def list(self, folder: str, is_deep: bool = False) -> dict[str, int]:
        """The size of each key in the folder, or anywhere below it."""
        with suppress(FileNotFoundError):
            found = self._call(self._list, f"{self._root}/{folder}".rstrip("/"), is_deep)
            start = len(self._root.lstrip("/")) + 1
            return {name.lstrip("/")[start:]: size for name, size in found.items()}
        return {}

    def _list(self, path: str, is_deep: bool) -> dict[str, int]:
        self._fs.invalidate_cache()
        found = self._fs.find(path, detail=True).values() if is_deep else self._fs.ls(path, True)
        return {one["name"]: one["size"] for one in found if one["type"] != "directory"}

    def read(self, key: str, start: int, size: int) -> bytes:
        """Raises FileNotFoundError if the key is not there."""
        path = f"{self._root}/{key}"
        return self._call(self._fs.cat_file, path, start=start, end=start + size)

    def put(
        self, key: str, data: bytes | Span, on_bytes: Callable[[int], None] = lambda count: None
    ) -> None:
        """`on_bytes` hears of each part that has been sent, and may raise to give up."""
        try:
            self._put(f"{self._root}/{key}", data, on_bytes)
        except FileNotFoundError as error:
            raise self._error(error, "Create the bucket, or correct the URL") from None

    def _put(self, path: str, data: bytes | Span, on_bytes: Callable[[int], None]) -> None:
        if isinstance(data, Span) and data.size > PART_BYTES:
            return self._put_large(path, data, on_bytes)
        content = data.read() if isinstance(data, Span) else data
        self._call(self._fs.pipe_file, path, content)
        return on_bytes(len(content))

    def _put_large(self, path: str, data: Span, on_bytes: Callable[[int], None]) -> None:
        def write() -> None:
            with self._fs.open(path, "wb", block_size=32 * 2**20) as file:
                for part in data.parts():
                    file.write(part.read())
                    on_bytes(part.size)

        self._call(write)

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self._call(self._fs.rm_file, f"{self._root}/{key}")

    def _call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        deadline = time.monotonic() + _SECONDS_FOR_RETRIES
        for tries, seconds in enumerate((*_SECONDS_BEFORE_RETRIES, None)):
            try:
                return function(*args, **kwargs)
            except FileNotFoundError:
                raise
            except Exception as error:  # each client has errors of its own
                if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
                    raise self._error(error, "Check the credentials and their rights") from None
                is_past_the_end = "satisfiable" in str(error)  # as a server says of such a range
                if seconds is None or is_past_the_end or (tries and time.monotonic() > deadline):
                    raise self._error(error, "Check the address and the connection") from None
                time.sleep(seconds)
        raise AssertionError

    def _error(self, error: Exception, remedy: str) -> StoreError:
        secrets.remember_environment()
        text = getattr(error, "strerror", None) or str(error) or type(error).__name__
        cause = secrets.hide(text.splitlines()[0])[:200].rstrip(".")
        return StoreError(f"cannot use {self.label}: {cause}. {remedy}.", cause)


class _S3Store(Store):
    """s3fs sends a large file in rounds of parts, and holds all of them in memory twice."""

    def __init__(self, fs: Any, root: str, label: str) -> None:
        super().__init__(fs, root, label)
        fs.retries = 1
        # Over all files.
        self._connections = threading.Semaphore(CONNECTIONS)

    def _put_large(self, path: str, data: Span, on_bytes: Callable[[int], None]) -> None:
        bucket, key, _ = self._fs.split_path(path)

        def call(method: str, **options: Any) -> Any:
            return self._call(self._fs.call_s3, method, Bucket=bucket, Key=key, **options)

        def send(number: int, part: Span) -> dict[str, Any]:
            options = {"Bucket": bucket, "Key": key, "UploadId": upload, "PartNumber": number}
            with self._connections:
                on_bytes(0)
                # Each try needs a new reader.
                reply = self._call(
                    lambda: self._fs.call_s3("upload_part", Body=_Reader(part), **options)
                )
            on_bytes(part.size)
            return {"PartNumber": number, "ETag": reply["ETag"]}

        upload = call("create_multipart_upload")["UploadId"]
        parts = list(data.parts(max(PART_BYTES, -(-data.size // _MAX_S3_PARTS))))
        try:
            sent = side_by_side(send, range(1, len(parts) + 1), parts)
            call("complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": sent})
        except BaseException:
            # Only the reply may have been lost, and the second try then finds no such upload.
            with suppress(Exception):
                if self._list(path.rpartition("/")[0], is_deep=False).get(path) == data.size:
                    return
                self._fs.call_s3("abort_multipart_upload", Bucket=bucket, Key=key, UploadId=upload)
            raise


class _MountStore(Store):
    """A folder that lacks links, locks or folder renames."""

    is_mount = True

    def _list(self, path: str, is_deep: bool) -> dict[str, int]:
        found: dict[str, int] = {}
        with os.scandir(path) as entries:  # unlike a walk, this takes no error for an empty folder
            for entry in entries:
                with suppress(FileNotFoundError):
                    if not entry.is_dir():
                        found[entry.path] = entry.stat().st_size
                    elif is_deep:
                        found |= self._list(entry.path, is_deep)
        return found

    def _put(self, path: str, data: bytes | Span, on_bytes: Callable[[int], None]) -> None:
        def chunks() -> Iterator[bytes]:
            for chunk in [data] if isinstance(data, bytes) else map(Span.read, data.parts()):
                yield chunk
                on_bytes(len(chunk))

        def write() -> None:
            files.make_folder(Path(path).parent)
            Path(path).unlink(missing_ok=True)  # what an earlier try has left
            files.write(Path(path), chunks())
            files.sync(Path(path).parent)

        self._call(write)

    def delete(self, key: str) -> None:
        super().delete(key)
        with suppress(OSError):  # until a folder is not empty
            for folder in Path(key).parents[:-2]:
                Path(self._root, folder).rmdir()


def open_store(location: str, label: str) -> Store:
    """For a URL, or for the absolute path of a mounted folder."""
    import fsspec  # which a local run need not wait for

    if (scheme := url_scheme(location)) is None:
        return _MountStore(fsspec.filesystem("file"), location, label)
    if scheme not in fsspec.available_protocols():  # nor a chain, whose cache would hide a writer
        raise UsageError(f"trainloop cannot open a URL of the kind {scheme}://. Try s3, gs or az.")
    options: dict[str, Any] = {"skip_instance_cache": True}
    is_s3 = _EXTRAS.get(scheme) == "s3"
    if is_s3:
        options["config_kwargs"] = _S3_CONFIG | fsspec.config.conf.get("s3", {}).get(
            "config_kwargs", {}
        )
    try:
        fs, root = fsspec.core.url_to_fs(location, **options)
    except ImportError as error:
        extra = _EXTRAS.get(scheme)
        remedy = f'In a trainloop checkout, run: pip install ".[{extra}]"' if extra else error
        raise UsageError(f"{scheme}:// needs a library that is not installed. {remedy}") from None
    except Exception as error:
        cause = secrets.hide(str(error)).partition("\n")[0]
        raise StoreError(
            f"cannot use {label}: {cause}. Check the URL and the credentials."
        ) from None
    if not root.strip("/"):
        raise UsageError(f"{label} names no bucket. Write it as {scheme}://BUCKET/RUN.")
    return (_S3Store if is_s3 else Store)(fs, root, label)
