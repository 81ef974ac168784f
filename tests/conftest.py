"""Fixtures: a daemon with its own root, and real git repositories to serve."""

import contextlib
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from tests.support import GIT_ENV, Host, Origin


@pytest.fixture(scope="session", autouse=True)
def clean_environment():
    """No test sees the developer's settings, git identity or remotes."""
    with pytest.MonkeyPatch.context() as patch:
        for key in [key for key in os.environ if key.startswith(("GITFS_", "GIT_"))]:
            patch.delenv(key)
        for key, value in {**GIT_ENV, "GITFS_CONFIG": os.devnull, "GITFS_REMOTE": "/nonexistent/{repo}"}.items():
            patch.setenv(key, value)
        yield


@pytest.fixture(scope="session", autouse=True)
def interruptible():
    """A shell's background job ignores SIGINT, and so would the children that tests send a Ctrl-C."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@contextlib.contextmanager
def _new_host():
    folder = Path(tempfile.mkdtemp(prefix="gitfs-test-"))
    folder.chmod(0o755)
    host = Host(folder)
    try:
        yield host
    finally:
        problems = host.tear_down()
        shutil.rmtree(folder, ignore_errors=True)
    assert not problems


@pytest.fixture(scope="session")
def shared_host():
    with _new_host() as host:
        yield host


@pytest.fixture
def host(shared_host, monkeypatch):
    """A daemon that tests share, to save starting one. Each test must leave it as it found it."""
    shared_host.enter(monkeypatch)
    yield shared_host
    assert not shared_host.clear()


@pytest.fixture
def own_host(monkeypatch):
    """A root for this test alone, which may set GITFS_* variables first, and kill or damage anything."""
    with _new_host() as host:
        host.enter(monkeypatch)
        host.allow_errors()
        yield host


@pytest.fixture
def fs(host):
    return host.client()


@pytest.fixture
def origin(host) -> Origin:
    """An empty upstream repository that the shared daemon fetches by `origin.name`."""
    return host.origin()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"no test may skip in CI: {report.longrepr}"
    return report
