"""These tests need torch, transformers and the kernel libraries, and use a GPU if there is one."""

import os

import pytest
import torch
from random_model import save_random_model

from ember import kernels

os.environ.update(AWS_EC2_METADATA_DISABLED="true", DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1")


@pytest.fixture(params=["cpu", *["cuda:0"] * torch.cuda.is_available()])
def device(request):
    return torch.device(request.param)


@pytest.fixture(params=kernels.DTYPES.values(), ids=kernels.DTYPES)
def dtype(request):
    return request.param


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("model"))
