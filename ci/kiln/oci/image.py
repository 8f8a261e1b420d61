"""An OCI image, and its forms on disk: a layout and an archive."""

import hashlib
import io
import json
import re
import tarfile
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import zstandard

from kiln.files import canonical_json, link_or_copy, replacing, sha256_file
from kiln.oci.reference import Reference

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
CONFIG = "application/vnd.oci.image.config.v1+json"
LAYER = "application/vnd.oci.image.layer.v1.tar"

_COMPRESSIONS = {b"\x1f\x8b": "+gzip", b"\x28\xb5\x2f\xfd": "+zstd"}


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _blob_name(digest: str) -> str:
    return f"blobs/sha256/{digest.removeprefix('sha256:')}"


def _describe(media_type: str, content: bytes) -> dict[str, Any]:
    return {"mediaType": media_type, "digest": digest_of(content), "size": len(content)}


@dataclass(frozen=True)
class Layer:
    digest: str
    media_type: str
    size: int
    # Where its bytes are: in a file, in an image of a registry, or in both.
    path: Path | None = None
    origin: Reference | None = None

    @classmethod
    def compress(cls, tar: Path) -> "Layer":
        """Replace a tar file with its compressed form. Equal tars give equal layers."""
        path = tar.with_name(f"{tar.name}.zst")
        with tar.open("rb") as source, path.open("wb") as target:
            # The output of zstd's threaded mode does not depend on the number of threads.
            zstandard.ZstdCompressor(level=3, threads=-1).copy_stream(source, target)
        tar.unlink()
        return cls(f"sha256:{sha256_file(path)}", f"{LAYER}+zstd", path.stat().st_size, path)

    @property
    def file(self) -> Path:
        assert self.path is not None, "the layer was not downloaded"
        return self.path


def parse_manifest(content: bytes) -> tuple[str, tuple[Layer, ...]]:
    """The digest of an image's config, and its layers. Anything else raises ValueError."""
    try:
        manifest = json.loads(content)
        config, *layers = (
            Layer(str(each["digest"]), str(each["mediaType"]), int(each["size"]))
            for each in (manifest["config"], *manifest["layers"])
        )
    except (KeyError, TypeError) as error:
        raise ValueError("it is not the manifest of one image") from error
    if not all(re.fullmatch("sha256:[0-9a-f]{64}", each.digest) for each in (config, *layers)):
        raise ValueError("a digest is malformed")
    return config.digest, tuple(layers)


@dataclass(frozen=True)
class Image:
    config: dict[str, Any]
    layers: tuple[Layer, ...]
    # Where a registry holds it.
    origin: Reference | None = None

    def held_by(self, reference: Reference) -> "Image":
        layers = tuple(replace(layer, origin=reference) for layer in self.layers)
        return Image(self.config, layers, reference)

    @property
    def address(self) -> Reference | None:
        return self.origin and self.origin.at(self.digest)

    @property
    def distinct_layers(self) -> list[Layer]:
        return list({layer.digest: layer for layer in self.layers}.values())

    @cached_property
    def config_bytes(self) -> bytes:
        return canonical_json(self.config)

    @cached_property
    def manifest_bytes(self) -> bytes:
        layers = [
            {"mediaType": layer.media_type, "digest": layer.digest, "size": layer.size}
            for layer in self.layers
        ]
        config = _describe(CONFIG, self.config_bytes)
        return canonical_json(
            {"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers}
        )

    @property
    def digest(self) -> str:
        return digest_of(self.manifest_bytes)

    @classmethod
    def read_layout(cls, folder: Path) -> "Image":
        """The first image of a layout. Layers that it holds uncompressed are compressed."""
        document = json.loads((folder / "index.json").read_bytes())
        while "manifests" in document:
            document = json.loads(
                (folder / _blob_name(document["manifests"][0]["digest"])).read_bytes()
            )
        config = json.loads((folder / _blob_name(document["config"]["digest"])).read_bytes())
        digests = [layer["digest"] for layer in document["layers"]]
        layers = {digest: _read_layer(folder, digest) for digest in set(digests)}
        return cls(config, tuple(layers[digest] for digest in digests))

    @classmethod
    def read_archive(cls, archive: Path, folder: Path) -> "Image":
        with tarfile.open(archive) as tar:
            for member in tar:
                path = (folder / member.name).resolve()
                if member.isfile() and path.is_relative_to(folder.resolve()):
                    tar.extract(member, folder, set_attrs=False)
        return cls.read_layout(folder)

    def _documents(self, name: str | None) -> dict[str, bytes]:
        entry = _describe(MANIFEST, self.manifest_bytes)
        entry["platform"] = {key: self.config[key] for key in ("architecture", "os")}
        if name:
            entry["annotations"] = {"io.containerd.image.name": name}
        return {
            "oci-layout": canonical_json({"imageLayoutVersion": "1.0.0"}),
            "index.json": canonical_json(
                {"schemaVersion": 2, "mediaType": INDEX, "manifests": [entry]}
            ),
            _blob_name(self.digest): self.manifest_bytes,
            _blob_name(digest_of(self.config_bytes)): self.config_bytes,
        }

    def write_layout(self, folder: Path) -> None:
        (folder / "blobs" / "sha256").mkdir(parents=True)
        for name, content in self._documents(None).items():
            (folder / name).write_bytes(content)
        for layer in self.distinct_layers:
            link_or_copy(layer.file, folder / _blob_name(layer.digest))

    def write_archive(self, path: Path, name: str, *, omit: Collection[str] = ()) -> None:
        """Write a tar that OCI tools and `docker load` read, less the layers named in `omit`."""
        documents = self._documents(name)
        # Docker's classic image store reads this file, and its containerd store reads index.json.
        documents["manifest.json"] = canonical_json(
            [
                {
                    "Config": _blob_name(digest_of(self.config_bytes)),
                    "RepoTags": [name],
                    "Layers": [_blob_name(layer.digest) for layer in self.layers],
                }
            ]
        )
        with replacing(path) as temporary, tarfile.open(temporary, "w") as tar:
            for member, content in documents.items():
                _add(tar, member, len(content), io.BytesIO(content))
            for layer in self.distinct_layers:
                if layer.digest not in omit:
                    with layer.file.open("rb") as stream:
                        _add(tar, _blob_name(layer.digest), layer.size, stream)


def _add(tar: tarfile.TarFile, name: str, size: int, stream: IO[bytes]) -> None:
    member = tarfile.TarInfo(name)
    member.size = size
    tar.addfile(member, stream)


def _read_layer(folder: Path, digest: str) -> Layer:
    path = folder / _blob_name(digest)
    with path.open("rb") as stream:
        start = stream.read(4)
    for magic, suffix in _COMPRESSIONS.items():
        if start.startswith(magic):
            return Layer(digest, LAYER + suffix, path.stat().st_size, path)
    return Layer.compress(path)
