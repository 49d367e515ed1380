"""The S3 bucket that OPFORGE_BLOB_URL names. Keys are relative to its prefix, and every failure is a `StoreFault`."""

import logging
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn
from urllib.parse import parse_qsl, unquote, urlsplit

import boto3
from boto3.s3.transfer import TransferConfig, create_transfer_manager
from botocore import exceptions
from botocore.config import Config
from botocore.parsers import ResponseParserError
from urllib3.exceptions import HTTPError

from opforge.errors import InputError
from service.store.errors import StoreFault

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

PART_BYTES, MAX_PARTS, PARTS_AT_ONCE = 8 * 2**20, 10_000, 4
CONNECT_SECONDS, READ_SECONDS = 4, 30
FORM = "write it as s3://BUCKET/PREFIX?endpoint=URL&region=NAME, where only the bucket is needed"

NO_ANSWER = "it does not answer; check that it is up, and the endpoint"
WRONG_REGION = "the bucket is in another region; set AWS_REGION"
STALE_TOKEN = "it refuses the session token; renew AWS_SESSION_TOKEN"
NO_KEY = "there are no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
# By S3's code, or by the library's class. Their own texts may quote a key, so none is passed on.
CAUSES = {
    "NoSuchBucket": "there is no such bucket; make it, or correct OPFORGE_BLOB_URL",
    "InvalidAccessKeyId": "it does not know the key; check AWS_ACCESS_KEY_ID",
    "SignatureDoesNotMatch": "it refuses the signature; check AWS_SECRET_ACCESS_KEY",
    "AccessDenied": "access is denied; let the key list, read, write and delete under the prefix",
    "RequestTimeTooSkewed": "its clock is far from this machine's; set them right",
    "SSLError": "TLS failed; check the endpoint's scheme, or name its authority in AWS_CA_BUNDLE",
    "HTTPClientError": "no request can be sent; check AWS_ACCESS_KEY_ID and the endpoint for stray characters",
    "ResponseParserError": "its replies are not S3's; check the endpoint",
    "ProfileNotFound": "there is no such profile; check AWS_PROFILE",
    "InvalidRegionError": "the region is no region's name; check it",
    **dict.fromkeys(("NoCredentialsError", "PartialCredentialsError"), NO_KEY),
    **dict.fromkeys(("ExpiredToken", "InvalidToken"), STALE_TOKEN),
    **dict.fromkeys(("PermanentRedirect", "AuthorizationHeaderMalformed"), WRONG_REGION),
}
FULL = ("QuotaExceeded", "XMinioStorageFull", "XMinioAdminBucketQuotaExceeded")
BROKEN_CONNECTION = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError, HTTPError)

log = logging.getLogger(__name__)


def _refuse(problem: str) -> NoReturn:
    raise InputError("bad_setting", f"OPFORGE_BLOB_URL: {problem}") from None


def _parse(url: str) -> tuple[str, str, dict[str, str]]:
    """The bucket, the prefix and the options. No complaint quotes the URL, which may hold a key by mistake."""
    if "@" in unquote(url):
        _refuse("it must hold no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    if not re.fullmatch(r"s3://[\w.-]{1,255}([/?][^#\s]*)?", url, re.ASCII):
        _refuse(f"it names no bucket; {FORM}")
    parts = urlsplit(url)
    options, names = dict(parse_qsl(parts.query, keep_blank_values=True)), [*filter(None, parts.path.split("/"))]
    if set(options) - {"endpoint", "region"}:
        _refuse(f"it has an unknown option; {FORM}")
    if not all(re.fullmatch(r"[\w.=-]+", name, re.ASCII) and name.strip(".") for name in names):
        _refuse("its prefix must be folders named with letters, digits and . _ - =")
    return parts.netloc, "".join(f"{name}/" for name in names), options


def _code_of(error: Exception) -> str:
    if isinstance(error, exceptions.ClientError):
        return str(error.response.get("Error", {}).get("Code"))
    return type(error).__name__


def _fault_of(error: Exception) -> StoreFault:
    code, status = _code_of(error), 0
    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    if status == 507 or code in FULL:
        return StoreFault("it is out of space; make room there", is_full=True)
    if code in CAUSES:
        return StoreFault(CAUSES[code])
    if isinstance(error, BROKEN_CONNECTION):
        return StoreFault(NO_ANSWER, may_be_starting=True)
    return StoreFault(f"a request failed with {code}; check the endpoint, and its log", may_be_starting=status >= 500)


def _clients(options: dict[str, str]) -> list["S3Client"]:
    """A patient one, and one that soon gives up."""
    config = Config(
        connect_timeout=CONNECT_SECONDS,
        read_timeout=READ_SECONDS,
        retries={"mode": "standard", "total_max_attempts": 3},
        max_pool_connections=100,
        tcp_keepalive=True,
        # Many stores refuse AWS's newer checksums, and our own hashes check every read.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    impatient = config.merge(
        Config(read_timeout=CONNECT_SECONDS, retries={"mode": "standard", "total_max_attempts": 2})
    )
    # The library reads only AWS_DEFAULT_REGION.
    region = options.get("region") or os.environ.get("AWS_REGION") or None
    try:
        session, endpoint = boto3.Session(), options.get("endpoint") or None
        return [session.client("s3", region, endpoint_url=endpoint, config=each) for each in (config, impatient)]
    except exceptions.BotoCoreError as error:
        _refuse(CAUSES.get(_code_of(error), f"AWS's settings fail with {_code_of(error)}; check them"))
    except ValueError:
        _refuse("the endpoint is no URL; write it, here or in AWS_ENDPOINT_URL, as https://HOST:PORT")


class _UntilDone:
    """The library would read a stream to its end, even for a transfer that has failed or is cancelled."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.transfer: Any = None

    def read(self, size: int = -1) -> bytes:
        return b"" if self.transfer and self.transfer.done() else self._stream.read(size)


class Bucket:
    """Threads may share it."""

    def __init__(self, url: str) -> None:
        self._name, self._prefix, options = _parse(url)
        # Without the endpoint, since machines may reach one store by different names.
        self.url = f"s3://{self._name}/{self._prefix}".removesuffix("/")
        self._client, self._impatient_client = _clients(options)
        self._last_fault = ""

    @contextmanager
    def _asking(self, *harmless: str) -> Iterator[None]:
        """A harmless code only ends the block. A fault that repeats is logged once."""
        try:
            yield
        except (exceptions.BotoCoreError, exceptions.ClientError, ResponseParserError, HTTPError) as error:
            if _code_of(error) not in harmless:
                fault = _fault_of(error)
                if self._last_fault != fault.cause:
                    log.error("the object store at %s failed: %s", self.url, fault.cause)
                self._last_fault = fault.cause
                raise fault from None
        self._last_fault = ""

    def _at(self, key: str) -> Any:
        return {"Bucket": self._name, "Key": self._prefix + key}

    def put(self, key: str, data: bytes) -> None:
        with self._asking():
            self._client.put_object(**self._at(key), Body=data)

    def get(self, key: str) -> bytes | None:
        """A small object, if there is one. A store that hangs is a fault within seconds."""
        with self._asking("NoSuchKey"):
            return self._impatient_client.get_object(**self._at(key))["Body"].read()
        return None

    def upload(self, key: str, stream: Any, size: int) -> None:
        """In parts, of which only a few are in memory. The object appears whole or not at all."""
        part = max(PART_BYTES, math.ceil(size / MAX_PARTS))
        config = TransferConfig(part, PARTS_AT_ONCE, part, preferred_transfer_client="classic")
        config.max_in_memory_upload_chunks = PARTS_AT_ONCE
        source: Any = _UntilDone(stream)
        with self._asking(), create_transfer_manager(self._client, config) as manager:
            source.transfer = manager.upload(source, self._name, self._prefix + key)
            source.transfer.result()

    def read(self, key: str, part: range, piece_bytes: int) -> Iterator[bytes]:
        """The range in pieces, from one request. They end early if the object is short or missing."""
        with self._asking("NoSuchKey", "InvalidRange"):
            reply = self._client.get_object(**self._at(key), Range=f"bytes={part.start}-{part.stop - 1}")
            try:
                if part.start and "ContentRange" not in reply:
                    raise StoreFault("it ignores Range; check any proxy before it")
                while piece := reply["Body"].read(piece_bytes):
                    # A broken connection first gives a short piece, and only the next read raises.
                    while len(piece) < piece_bytes and (more := reply["Body"].read(piece_bytes - len(piece))):
                        piece += more
                    yield piece
            finally:
                reply["Body"].close()

    def delete(self, key: str) -> None:
        with self._asking("NoSuchKey"):
            self._client.delete_object(**self._at(key))

    def list_page(self, folder: str, after: str = "") -> tuple[list[str], str]:
        """Up to a thousand keys, and the one to go on after, or "" at the end."""
        start: Any = {"StartAfter": self._prefix + after} if after else {}
        with self._asking():
            page = self._client.list_objects_v2(Bucket=self._name, Prefix=f"{self._prefix}{folder}/", **start)
        keys = [each["Key"].removeprefix(self._prefix) for each in page.get("Contents", ())]
        return keys, keys[-1] if keys and page.get("IsTruncated") else ""

    def unfinished_uploads(self, start: str) -> list[tuple[str, str]]:
        """The key and the id of each multipart upload whose key starts so."""
        with self._asking():
            pages = self._client.get_paginator("list_multipart_uploads")
            found = pages.paginate(Bucket=self._name, Prefix=self._prefix + start)
            uploads = [each for page in found for each in page.get("Uploads", ())]
        return [(each["Key"].removeprefix(self._prefix), each["UploadId"]) for each in uploads]

    def abort(self, key: str, upload_id: str) -> None:
        with self._asking("NoSuchUpload"):
            self._client.abort_multipart_upload(**self._at(key), UploadId=upload_id)
