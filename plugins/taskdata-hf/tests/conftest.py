import datasets
import huggingface_hub.constants
import pytest


@pytest.fixture(autouse=True)
def offline_with_a_cache_of_its_own(tmp_path, monkeypatch):
    """Not through the environment, which other tests in this process share."""
    for settings in (datasets.config, huggingface_hub.constants):
        monkeypatch.setattr(settings, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf-cache")
