import os
from unittest.mock import patch

import pytest

from tiif_ray.backends import ResourceAllocation
from tiif_ray.generators.devices import DeviceManager


@pytest.mark.parametrize(
    "user_variable",
    [None, "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"],
)
def test_allocator_default_applies_only_without_a_user_setting(user_variable):
    user_settings = {user_variable: "expandable_segments:False"} if user_variable else {}
    others = {name: value for name, value in os.environ.items() if "ALLOC_CONF" not in name}
    with patch.dict(os.environ, others | user_settings, clear=True):
        DeviceManager(ResourceAllocation())
        settings = {name: value for name, value in os.environ.items() if "ALLOC_CONF" in name}
    assert settings == (user_settings or {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
