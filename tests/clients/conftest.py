import socket

import pytest

from tests.chat import families
from tests.clients.episodes import QWEN

OFFLINE = {
    "OPENAI_API_KEY": "any",
    "ANTHROPIC_API_KEY": "any",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "MSWEA_COST_TRACKING": "ignore_errors",
}
"""The variables that keep the clients from calling their makers' services."""
_EXPORTERS = (
    "LMNR_PROJECT_API_KEY",
    "OTEL_ENDPOINT",
    "OTEL_EXPORTER_OTLP_ENDPOINT",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
)
"""OpenHands sends traces if one of these is set."""


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return families.make_model(tmp_path_factory.mktemp("qwen"), QWEN, context=2**16)


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """Turns off the clients' outside calls, and fails a test that looks up another host anyway."""
    for name, value in OFFLINE.items():
        monkeypatch.setenv(name, value)
    for name in _EXPORTERS:
        monkeypatch.delenv(name, raising=False)
    for name in ("HOME", "MSWEA_GLOBAL_CONFIG_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    outside = []
    look_up = socket.getaddrinfo

    def only_loopback(host, *args, **kwargs):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            outside.append(host)
            raise socket.gaierror(f"{host} is not loopback")
        return look_up(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    yield
    assert not outside
