import http.client
import json
import queue
import threading
import time
from contextlib import closing, contextmanager
from unittest.mock import patch

import openai

from kvstream_torch._cli import serve
from kvstream_torch._cli.arguments import make_parser
from kvstream_torch._server.app import Server


class Served:
    def __init__(self, server, port, name):
        self.server, self.worker, self.port, self.name = server, server.worker, port, name
        self.model = server.worker.engine.anatomy.model
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1",
            api_key="secret",
            max_retries=0,
            timeout=120,
            http_client=openai.DefaultHttpxClient(trust_env=False),  # never through a proxy
        )

    def chat(self, content, **fields):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        fields = {"model": self.name, "max_tokens": 12, "temperature": 0} | fields
        return self.client.chat.completions.create(messages=messages, **fields)

    def say(self, content, **fields):
        return self.chat(content, **fields).choices[0].message.content

    def complete(self, prompt, **fields):
        fields = {"model": self.name, "temperature": 0} | fields
        return self.client.completions.create(prompt=prompt, **fields)

    def send(self, body, path="/v1/completions", method="POST", **headers):
        """An open connection, on which a request has gone out."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, path, body, headers)
        return connection

    def raw(self, *args, **kwargs):
        with closing(self.send(*args, **kwargs)) as connection:
            response = connection.getresponse()
            return response.status, response.read(), response.headers


@contextmanager
def serving(folder, *flags):
    """`kvstream serve` on a thread of this process, on a free port of loopback."""
    flags = ("serve", "--model", folder, "--device", "cpu", "--dtype", "fp32", "--port", 0, *flags)
    args, started, run = make_parser().parse_args(map(str, flags)), queue.Queue(), Server.run

    def announce(server, sockets):
        started.put(Served(server, sockets[0].getsockname()[1], str(folder)))
        run(server, sockets)

    def work():
        try:
            serve.run(args)
        except BaseException as error:
            started.put(error)

    thread = threading.Thread(target=work, daemon=True)
    with patch.object(Server, "run", announce):
        thread.start()
        if isinstance(served := started.get(timeout=300), BaseException):
            raise served
    try:
        yield served
    finally:
        served.client.close()
        served.server.should_exit = True
        thread.join(60)
        assert not thread.is_alive()
    if not started.empty():
        raise started.get()


@contextmanager
def at_each_pass(served, action):
    """Calls `action(logits)` after each forward pass of the served model."""
    hook = served.model.lm_head.register_forward_hook(lambda _, __, out: action(out))
    try:
        yield
    finally:
        hook.remove()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
