"""A client of one of Paddle's key-value stores, whose requests have a deadline."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Callable
from concurrent import futures
from functools import cache
from queue import SimpleQueue
from typing import Any

from ..paddle_compat.process_groups import job_store_endpoint, tcp_store

_Request = Callable[[Any], Any]
SECONDS_TO_ANSWER = 2.0


class Store:
    """Asks a store on a thread of its own, since Paddle would wait for ever for a frozen server.

    Any thread may ask. A request raises ConnectionError if the server is gone, and TimeoutError at
    its deadline on the clock of `time.monotonic`. It always gets `SECONDS_TO_ANSWER`, since the
    store is not to blame if this rank was itself held up until after the deadline.
    """

    def __init__(self, rank: int, connect: Callable[[], Any]) -> None:
        self.rank = rank
        """The global rank whose process is the server."""
        self._requests: SimpleQueue[tuple[_Request, futures.Future[Any]]] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, args=[connect], daemon=True)
        self._starting = threading.Lock()

    def add(self, key: str, amount: int, deadline: float = 0.0) -> int:
        return int(self._ask(lambda client: client.add(key, amount), deadline))

    def number(self, key: str) -> int:
        """The number under a key, or 0 if there is none."""
        return self.add(key, 0)

    def get(self, key: str, deadline: float) -> str:
        """The text under a key, which must exist."""
        return str(self._ask(lambda client: client.get(key).decode(), deadline))

    def set(self, key: str, value: object, deadline: float = 0.0) -> None:
        # Paddle's `set` has no answer. That of `wait` shows that the value has arrived.
        self._ask(lambda client: (client.set(key, str(value)), client.wait(key)), deadline)

    def _ask(self, request: _Request, deadline: float) -> Any:
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()
        answer: futures.Future[Any] = futures.Future()
        self._requests.put((request, answer))
        if not futures.wait([answer], max(SECONDS_TO_ANSWER, deadline - time.monotonic())).done:
            raise TimeoutError(f"the store on rank {self.rank} does not answer")
        if error := answer.exception():
            raise ConnectionError(f"the store on rank {self.rank} is gone") from error
        return answer.result()

    def _serve(self, connect: Callable[[], Any]) -> None:
        connected = cache(connect)
        while True:
            request, answer = self._requests.get()
            try:
                answer.set_result(request(connected()))
            except Exception as error:
                answer.set_exception(error)


@cache
def store_of_job() -> Store:
    """The store on rank 0, over a connection that Paddle does not use."""
    return Store(0, _connect_to_job)


def _connect_to_job() -> Any:
    endpoint = job_store_endpoint()
    socket.create_connection(endpoint).close()  # Paddle would retry a refusal for 15 minutes.
    return tcp_store(*endpoint, is_server=False)
