"""Docker is sent only the layers that it lacks."""

import uuid

from releases import run
from support import make_wheel

from kiln.execute import packing
from kiln.oci import daemon
from kiln.oci.image import SYSTEM_LABEL, Image


def test_docker_takes_an_image_without_the_layers_that_it_holds(docker_client, tmp_path):
    def layer():
        wheel = make_wheel(tmp_path / "a-1-py3-none-any.whl", {"text": uuid.uuid4().hex})
        return packing.wheel_layers(wheel, "3.13", [], tmp_path)[0]

    below, base = layer(), layer()
    system = packing.as_image([below], "linux/amd64")
    names = [daemon.temporary_name() for _ in range(2)]
    try:
        for name in names:
            image = packing.as_image([below, base, layer()], "linux/amd64")
            config = image.config | {"config": {"Labels": {SYSTEM_LABEL: system.digest}}}
            image = Image(config, image.layers)
            run(lambda client: daemon.load(docker_client, client, image, system, name, tmp_path))  # noqa: B023
            held = docker_client.api.inspect_image(name)["RootFS"]["Layers"]
            assert held == config["rootfs"]["diff_ids"]
            # The second image must load without these.
            for each in (below, base):
                each.layer.file.unlink(missing_ok=True)
    finally:
        for name in names:
            daemon.untag(docker_client, name)
