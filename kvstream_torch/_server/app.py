"""The server's two threads: one for HTTP, and one for the model."""

import asyncio
import socket
import threading
from collections.abc import Sequence

import uvicorn

from .guard import Access
from .orders import Orders
from .routes import make_app
from .worker import Worker


class Server(uvicorn.Server):
    """`names` are those that the model answers to."""

    def __init__(
        self, worker: Worker, orders: Orders, names: Sequence[str], access: Access
    ) -> None:
        app = make_app(worker, orders, names, access)
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5))
        self.worker, self.orders = worker, orders

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        """Raises what ended the engine, so that a supervisor starts a new process.

        The model stays on the thread that loaded it, and HTTP gets a new one. Once two threads
        have each started OpenMP's workers, those sleep between kernels, and wake slowly.
        """
        failures: list[BaseException] = []

        def serve_http() -> None:
            try:
                uvicorn.Server.run(self, sockets)
            except BaseException as error:
                failures.append(error)
            self.worker.engine.close()

        http = threading.Thread(target=serve_http, name="http")  # a daemon, if this thread is one
        with self.capture_signals():
            http.start()
            try:
                self.worker.run()
            finally:
                self.should_exit = True
                http.join()
        if failures:
            raise failures[0]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await asyncio.to_thread(self.worker.close)  # first, or open replies would hold it up
        await super().shutdown(sockets)
