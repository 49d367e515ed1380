"""Requests to the service, sent again where that is safe."""

import hashlib
import itertools
import json
import random
import time
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

import httpx
from pydantic import BaseModel, RootModel

from opforge.client.errors import AccessError, ServiceError, error_of
from opforge.client.progress import Listener, Progress
from opforge.client.settings import Address
from opforge.errors import InputError, OpforgeError

# A proxy gives the 502 and the 504.
PASSING_STATUSES = (429, 502, 503, 504, 507)
# With these, nothing has reached the service.
NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS, MAX_RETRY_AFTER_SECONDS = 0.25, 10, 60
# A service that has never answered is more likely a wrong URL than a restart.
RETRIES_OF_A_STRANGER = 2
QUIET_SECONDS, CONNECT_SECONDS = 300, 10
# Of a slow database.
STORED_BYTES_A_SECOND = 5 * 10**6

Result = TypeVar("Result")
Model = TypeVar("Model", bound=BaseModel)
_Object = RootModel[dict[str, Any]]


class _Page(BaseModel):
    items: list[Any]
    next: str | None


class _Passing(Exception):
    """A failure that may not happen again."""

    def __init__(self, error: OpforgeError, retry_after: str = "") -> None:
        self.error = error
        self.seconds = min(int(retry_after), MAX_RETRY_AFTER_SECONDS) if retry_after.isdecimal() else 0


def timeout_for(upload_bytes: int) -> httpx.Timeout:
    """An upload is stored, or its stored copy is checked, before it is answered."""
    return httpx.Timeout(QUIET_SECONDS + upload_bytes // STORED_BYTES_A_SECOND, connect=CONNECT_SECONDS)


def to_json(value: Any) -> str:
    """With specs, and NumPy's arrays and numbers, anywhere in it."""

    def plain(part: Any) -> Any:
        if isinstance(part, BaseModel):
            return part.model_dump(exclude_unset=True)
        if hasattr(part, "tolist"):
            return part.tolist()
        raise InputError("bad_request", f"the request holds a {type(part).__name__}, which JSON cannot")

    return json.dumps(value, default=plain, sort_keys=True)


class Transport:
    def __init__(self, address: Address, retries: int, tell: Listener, inner: httpx.BaseTransport | None) -> None:
        self.address, self._retries, self._tell, self._has_answered = address, retries, tell, False
        headers = {b"Authorization": f"Bearer {address.token}".encode()} if address.token else {}
        # A proxy that the environment names would see the saved token.
        self._http = httpx.Client(
            base_url=address.url,
            headers=headers,
            timeout=timeout_for(0),
            transport=inner,
            trust_env=not address.is_local,
        )

    def close(self) -> None:
        self._http.close()

    def request(self, method: str, path: str, *, repeatable: bool = True, **parts: Any) -> httpx.Response:
        """One that is not `repeatable` is sent again only if it never reached the service."""
        return self._retrying(lambda: self._checked(self._http.request(method, path, **parts)), repeatable)

    def json(self, method: str, path: str, **parts: Any) -> Any:
        return self.record(_Object, method, path, **parts).root

    def record(self, kind: type[Model], method: str, path: str, **parts: Any) -> Model:
        reply = self.request(method, path, **parts)
        try:
            return kind.model_validate(reply.json())
        except ValueError:
            raise self._not_ours(reply) from None

    def pages(self, path: str, **filters: Any) -> Iterator[Any]:
        query = {key: value for key, value in filters.items() if value is not None}
        while True:
            page = self.record(_Page, "GET", path, params=query)
            yield from page.items
            if page.next is None:
                return
            query["cursor"] = page.next

    def download(self, path: str, file: IO[bytes], label: str, content: tuple[str, int] | None = None) -> httpx.Headers:
        """`content` is its SHA-256 and size, where they are known. Otherwise httpx holds it to its Content-Length."""
        sha256, size = content or ("", 0)

        def attempt() -> httpx.Headers:
            digest = hashlib.sha256()
            file.seek(0)
            file.truncate()
            with self._http.stream("GET", path) as reply:
                stated = reply.headers.get("content-length", "")
                total = int(stated) if stated.isdecimal() and not content else size
                for chunk in self._checked(reply).iter_bytes():
                    digest.update(chunk)
                    file.write(chunk)
                    if content and file.tell() > size:
                        break
                    self._tell(Progress("downloading", label, file.tell(), total))
            if content and digest.hexdigest() != sha256:
                problem = f"the download of {label} does not match its SHA-256; check any proxy before the service"
                raise _Passing(ServiceError("bad_download", problem))
            return reply.headers

        return self._retrying(attempt, True)

    def _retrying(self, attempt: Callable[[], Result], repeatable: bool) -> Result:
        for number in itertools.count():
            may_repeat, seconds = repeatable, 0
            try:
                return attempt()
            except _Passing as passing:
                error, seconds = passing.error, passing.seconds
            except httpx.RequestError as cause:
                error, may_repeat = self._unreachable(cause), repeatable or isinstance(cause, NOT_SENT)
                if isinstance(cause, NOT_SENT) and not self._has_answered and number >= RETRIES_OF_A_STRANGER:
                    break
            if not may_repeat or number >= self._retries:
                break
            self._tell(Progress("retrying", error.message))
            time.sleep(max(seconds, min(FIRST_PAUSE_SECONDS * 2**number, MAX_PAUSE_SECONDS) * random.uniform(0.7, 1)))
        raise error

    def _checked(self, reply: httpx.Response) -> httpx.Response:
        self._has_answered = True
        if reply.is_success:
            return reply
        reply.read()
        try:
            error = error_of(reply.status_code, reply.json()["error"])
        except (ValueError, LookupError, TypeError):
            error = self._not_ours(reply)
        if reply.status_code in PASSING_STATUSES:
            raise _Passing(error, reply.headers.get("retry-after", ""))
        if reply.status_code == 401 and not self.address.token:
            advice = ", or OPFORGE_HOME to its data folder" if self.address.is_local else ""
            raise AccessError(error.code, f"{self.address.url} needs a token; set OPFORGE_TOKEN{advice}")
        raise error

    def _not_ours(self, reply: httpx.Response) -> ServiceError:
        answer = f"{reply.status_code} {reply.reason_phrase}"
        answer += f" to {reply.headers['location']}" if reply.has_redirect_location else ""
        problem = f"{self.address.url} answered {answer}, and not as opforge does; check OPFORGE_URL and any proxy"
        return ServiceError("bad_reply", problem, {"status": reply.status_code})

    def _unreachable(self, cause: httpx.RequestError) -> ServiceError:
        advice = "start it with `opforge serve`, or set OPFORGE_URL" if self.address.is_local else "check OPFORGE_URL"
        problem = f"no answer from the service at {self.address.url} ({str(cause) or type(cause).__name__})"
        return ServiceError("unreachable", f"{problem}; {advice}")
