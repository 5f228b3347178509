from functools import cache

import pytest
from support import vlms


@pytest.fixture(scope="session")
def vlm(tmp_path_factory):
    """Makes a tiny vision-language model of a family, once, and returns its folder."""

    @cache
    def make(family="qwen3_vl"):
        return vlms.save_vlm(tmp_path_factory.mktemp(family), family)

    return make
