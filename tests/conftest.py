import os

os.environ["JAX_PLATFORMS"] = "cpu"

import hypothesis
import object_store  # noqa: F401 (registers standin://)
import pytest

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The URL of an empty bucket in the stand-in object store, with an empty local cache."""
    (tmp_path / "objects").mkdir()
    monkeypatch.setenv("STANDIN_STORE", str(tmp_path / "objects"))
    monkeypatch.setenv("RTD_CACHE_DIR", str(tmp_path / "cache"))
    return "standin://bucket"
