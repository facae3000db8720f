"""A Dask cluster's workers. Each call is a task that is pinned to one of them."""

import asyncio
import pickle
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import Any, TypeVar

from distributed import Client, KilledWorker, Security
from distributed.comm import core

from hidet_core import BuildError, Device, Target
from hidet_dask.pool import RemotePool, Workers

T = TypeVar("T")

_CONNECT_SECONDS, _ANSWER_SECONDS, _POLL_SECONDS = 5, 30, 1
# A task's arguments stay with the scheduler. Larger ones, such as weights, only pass through it.
_INLINE_BYTES = 1 << 20


def _run(function: bytes) -> tuple[Any, Exception | None]:
    """Dask would look inside a function's arguments for tasks, and would log a refusal as a failure of its own."""
    try:
        return pickle.loads(function)(), None
    except Exception as error:
        return None, error


class _Cluster(Workers):
    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address = client, address
        self._is_lost = False

    def names(self) -> Sequence[str]:
        client, reason = self._client, "its connection has closed"
        if client.status == "running" and not self._is_lost:
            try:
                return sorted(client.sync(client.scheduler.ncores, callback_timeout=_ANSWER_SECONDS))
            except OSError as error:
                reason = str(error) or f"it has not answered in {_ANSWER_SECONDS} s"
        self._is_lost = True
        raise BuildError(f"the Dask scheduler at {self._address} is lost: {reason}. What has been measured is kept")

    def call(self, name: str, function: Callable[[], T]) -> T:
        result: T
        try:
            result, error = self._wait(name, pickle.dumps(function))
        except (KilledWorker, CancelledError, OSError) as loss:
            raise ConnectionError(f"the worker {name} is lost") from loss
        except Exception:
            if self._client.status != "running":  # a closed client has errors of no particular class
                raise ConnectionError(f"the worker {name} is out of reach") from None
            raise
        if error is not None:
            raise error
        return result

    def _wait(self, name: str, function: bytes) -> Any:
        """Dask holds a pinned task until its worker comes back, which it never does. So look for the worker too."""
        client, argument = self._client, function
        if len(function) > _INLINE_BYTES:
            argument = client.scatter(function, workers=[name], hash=False, direct=False, timeout=_CONNECT_SECONDS)
        future = client.submit(_run, argument, key=f"hidet-{uuid.uuid4().hex}", workers=[name])
        try:
            while not future.done():
                with suppress(TimeoutError):
                    future.exception(timeout=_POLL_SECONDS)
                if not future.done() and name not in self.names():
                    raise ConnectionError
            return future.result(timeout=_ANSWER_SECONDS)
        finally:
            future.release()


async def _greet(address: str) -> None:
    """A client would wait for ever on a port that accepts it and then says nothing."""
    async with asyncio.timeout(_CONNECT_SECONDS + 1):
        arguments = Security().get_connection_args("client")  # type: ignore[no-untyped-call]
        peer: Any = await core.connect(address, timeout=_CONNECT_SECONDS, **arguments)  # type: ignore[no-untyped-call]
        try:
            await peer.write({"op": "identity", "reply": True})
            if (kind := (await peer.read())["type"]) != "Scheduler":
                raise ValueError(f"what answers there is a {kind}")
        finally:
            peer.abort()


@contextmanager
def connect(address: str, target: Target, device: Device, processor: str | None) -> Iterator[RemotePool]:
    try:
        with ThreadPoolExecutor(1) as thread:  # a notebook's own thread has an event loop already
            thread.submit(asyncio.run, _greet(address)).result()
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except Exception as error:  # whatever else listens there may say anything
        reason = "it does not answer" if isinstance(error, TimeoutError) else error.__cause__ or error
        raise BuildError(
            f"cannot reach the Dask scheduler at {address}: {str(reason) or error}; "
            "start one with `dask scheduler`, or check the address"
        ) from error
    try:
        with closing(RemotePool(_Cluster(client, address), target, device, processor)) as pool:
            yield pool
    finally:
        with suppress(OSError):
            client.close(timeout=_CONNECT_SECONDS)  # type: ignore[no-untyped-call]
