import pytest

from tests.support.internals import balancer


@pytest.fixture
def hurried(monkeypatch):
    """Loaders in this process look for replicas thirty times as often."""
    monkeypatch.setattr(balancer, "TICK_S", 0.1)
