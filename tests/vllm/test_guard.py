"""Every route of vLLM's own application, built from the flags that `serve` gives it."""

import re

import pytest
from fastapi.testclient import TestClient
from prometheus_client import CollectorRegistry
from starlette.testclient import WebSocketDenialResponse
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.app import build_app
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvstream_torch._cli.arguments import make_parser
from kvstream_torch._cli.serve_vllm import vllm_flags
from kvstream_torch._vllm import metrics

PAGE = "http://localhost:3000"


def application(*theirs):
    ours = make_parser().parse_args(
        ["serve", "--engine", "vllm", "--allow-origin", PAGE, "--", *theirs]
    )
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(vllm_flags(ours))
    return build_app(args, ("generate",))


@pytest.mark.parametrize("source", ["ours", "their variable", "their flag"])
def test_only_health_is_open(source, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")  # which adds routes such as /collective_rpc
    monkeypatch.setattr(metrics, "get_prometheus_registry", CollectorRegistry)
    if variable := {"ours": "KVSTREAM_API_KEY", "their variable": "VLLM_API_KEY"}.get(source):
        monkeypatch.setenv(variable, "secret")
    app = application(*([] if variable else ["--api-key", "secret"]))
    paths = app.openapi()["paths"]
    routes = {(method, re.sub("{.*?}", "x", path)) for path in paths for method in paths[path]}
    assert {("post", "/invocations"), ("post", "/tokenize"), ("post", "/collective_rpc")} < routes
    routes |= {("get", "/docs"), ("get", "/metrics"), ("options", "/invocations"), ("get", "/x")}
    client = TestClient(app, raise_server_exceptions=False)  # there is no engine behind it
    for headers in ({}, {"Authorization": "Bearer wrong"}, {"x-api-key": ""}):
        answered = {
            path
            for method, path in routes
            if client.request(method, path, headers=headers).status_code != 401
        }
        assert answered == {"/health"}
    with pytest.raises(WebSocketDenialResponse), client.websocket_connect("/v1/realtime"):
        pass
    preflight = {"Origin": PAGE, "Access-Control-Request-Method": "POST"}
    assert client.options("/v1/completions", headers=preflight).status_code == 200
