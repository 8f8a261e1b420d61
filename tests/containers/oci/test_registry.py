"""The registry client and the image store, on a real registry."""

import os
import ssl
import uuid

import httpx
import pytest
from meter import metering
from releases import run
from support import make_wheel

from kiln.errors import InputError
from kiln.execute import packing
from kiln.oci.image import digest_of
from kiln.oci.reference import Reference
from kiln.oci.registry import DamagedImageError, Registries
from kiln.store.images import ImageStore


@pytest.fixture
def image(tmp_path):
    wheel = make_wheel(tmp_path / "noise-1.0-py3-none-any.whl", {"noise": os.urandom(1 << 20)})
    return packing.as_image(packing.wheel_layers(wheel, "3.13", [], tmp_path), "linux/amd64")


@pytest.fixture
def stored(registry, image, tmp_path):
    reference = Reference(registry, uuid.uuid4().hex, "v1-system-key")
    run(lambda registries: registries.push(reference, image, tmp_path))
    return run(lambda registries: registries.read(reference))


def test_a_layer_is_copied_to_another_registry(registry, stored, image, tmp_path):
    with metering(int(registry.partition(":")[2])) as meter:
        target = Reference(meter.address, uuid.uuid4().hex, "copy")
        run(lambda registries: registries.push(target, stored, tmp_path))
        assert meter.sent > 1 << 20
        copy = run(lambda registries: registries.read(target))
        (tmp_path / "work").mkdir()
        here = run(lambda registries: registries.download(copy, tmp_path / "work"))
    assert here.digest == image.digest
    assert here.layers[0].file.read_bytes() == image.layers[0].file.read_bytes()


def delete_blob(image, digest):
    url = f"http://{image.origin.registry}/v2/{image.origin.repository}/blobs/{digest}"
    httpx.delete(url, trust_env=False).raise_for_status()


def test_a_lost_layer_is_named(stored, tmp_path):
    delete_blob(stored, stored.layers[0].digest)
    with pytest.raises(DamagedImageError, match=stored.layers[0].digest):
        run(lambda registries: registries.download(stored, tmp_path))


def test_a_damaged_image_is_reported_and_is_a_miss(stored):
    delete_blob(stored, digest_of(stored.config_bytes))
    warnings = []

    def get(registries):
        return ImageStore.open(registries, stored.origin.name, []).get(
            "system", "key", warnings.append
        )

    assert run(get) is None
    assert f"{stored.origin} is damaged" in warnings[0]


@pytest.mark.parametrize("text", ["cache:tag", "Upper/Case", "cache@sha256:" + "0" * 64])
def test_an_image_store_is_a_repository(text):
    with pytest.raises(InputError, match="--image-store"):
        ImageStore.open(Registries(ssl.create_default_context), text, [])
