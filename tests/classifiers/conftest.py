import pytest


@pytest.fixture
def narrow_hagmil(monkeypatch):
    """HAG-MIL's 90 million weights make even a tiny step take a second."""
    from wisemae_ray.classifiers.models import hagmil

    monkeypatch.setattr(hagmil, "WIDTHS", (32, 48, 16, 32))
    monkeypatch.setattr(hagmil, "EMBEDDING_WIDTH", 16)
    monkeypatch.setattr(hagmil, "POOLED_WIDTH", 64)
    return hagmil
