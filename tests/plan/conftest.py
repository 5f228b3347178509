import pytest

from rayft.model.probe import probe_capabilities

_PROBED = {}


@pytest.fixture(autouse=True)
def probe_each_model_once(monkeypatch):
    """These tests plan the same few models many times, and the probe takes longer than the plan."""

    def probe(model_config, max_length, trust_remote_code):
        # None of these models has rotary embeddings that depend on the length.
        key = model_config.to_json_string()
        if key not in _PROBED:
            _PROBED[key] = probe_capabilities(model_config, max_length, trust_remote_code)
        return _PROBED[key]

    monkeypatch.setattr("rayft.model.outline.probe_capabilities", probe)
