"""OCI images and manifests, and an image's forms on disk: a layout and an archive."""

import hashlib
import json
import re
import tarfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from shutil import copyfileobj
from typing import IO, Annotated, Any, cast

import zstandard
from pydantic import BaseModel, ConfigDict, Field

from kiln.files import HashingWriter, canonical_json, link_or_copy, replacing
from kiln.oci.reference import Reference

# The digest of the system image that an image was assembled on.
SYSTEM_LABEL = "kiln.system"
# The key in a system image's config that lists its packages. They would not fit in a label.
PACKAGES = "kiln.packages"
# The key that lists its binaries for another CPU, if it has any.
FOREIGN = "kiln.foreign"
# The key that holds its `layers.Folders`, for a layer that puts files into them.
FOLDERS = "kiln.folders"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
CONFIG = "application/vnd.oci.image.config.v1+json"
LAYER = "application/vnd.oci.image.layer.v1.tar"
_COMPRESSIONS = {b"\x1f\x8b": "+gzip", b"\x28\xb5\x2f\xfd": "+zstd"}
INDEX_TYPES = (INDEX, "application/vnd.docker.distribution.manifest.list.v2+json")
MANIFEST_TYPES = (*INDEX_TYPES, MANIFEST, "application/vnd.docker.distribution.manifest.v2+json")
# BuildKit marks an attestation with the digest of the image that it is about.
_ATTESTS = "vnd.docker.reference.digest"


@dataclass(frozen=True)
class Layer:
    digest: str
    media_type: str
    size: int
    # The layer's bytes are in a file, in an image of a registry, or in both.
    path: Path | None = None
    origin: Reference | None = None
    # Or else this function downloads them from a store. It blocks.
    fetch: Callable[[], Path] | None = field(default=None, compare=False)

    @classmethod
    def compress(cls, tar: Path) -> "Layer":
        """Replace a tar file with its compressed form. Equal tars give equal layers."""
        with tar.open("rb") as source:
            layer, _ = cls.write(tar.with_name(f"{tar.name}.zst"), partial(copyfileobj, source))
        tar.unlink()
        return layer

    @classmethod
    def write(cls, path: Path, fill: Callable[[IO[bytes]], object]) -> tuple["Layer", str]:
        """Compress and hash the tar that `fill` writes, in one pass. Returns its diff id too."""
        with path.open("wb") as file:
            packed = HashingWriter(file.write)
            # The output of zstd's threaded mode does not depend on the number of threads.
            compressor = zstandard.ZstdCompressor(level=3, threads=-1)
            with compressor.stream_writer(cast(IO[bytes], packed), closefd=False) as stream:
                fill(cast(IO[bytes], plain := HashingWriter(stream.write)))
        layer = cls(f"sha256:{packed.sha256}", f"{LAYER}+zstd", packed.tell(), path)
        return layer, f"sha256:{plain.sha256}"

    @property
    def file(self) -> Path:
        assert self.path is not None, "the layer was not downloaded"
        return self.path


@dataclass(frozen=True)
class Image:
    """An image that kiln assembles, as its config and layers."""

    config: dict[str, Any]
    layers: tuple[Layer, ...]
    # The repository that holds the image, if one does.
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
        with replacing(path) as temporary, temporary.open("wb") as stream:
            stream.writelines(self.archive(name, omit=omit))

    def archive(self, name: str, *, omit: Collection[str] = ()) -> Iterator[bytes]:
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
        for member, content in documents.items():
            yield _header(member, len(content)) + content + _padding(len(content))
        for layer in self.distinct_layers:
            if layer.digest not in omit:
                yield _header(_blob_name(layer.digest), layer.size)
                with layer.file.open("rb") as stream:
                    yield from iter(partial(stream.read, 1 << 20), b"")
                yield _padding(layer.size)
        yield bytes(2 * tarfile.BLOCKSIZE)


class Descriptor(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")

    mediaType: str
    digest: Annotated[str, Field(pattern="^sha256:[0-9a-f]{64}$")]
    size: int
    platform: dict[str, Any] | None = None
    annotations: dict[str, str] | None = None

    @property
    def runs_on(self) -> str:
        return "/".join(str((self.platform or {}).get(key)) for key in ("os", "architecture"))


class _Document(BaseModel):
    mediaType: str = ""
    manifests: list[Descriptor] = []
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None
    annotations: dict[str, str] | None = None


@dataclass(frozen=True)
class Manifest:
    """Any image's manifest or index. It keeps the exact bytes, which its digest hashes."""

    content: bytes
    media_type: str
    # An index has children. An image has blobs, of which its config is the first.
    children: tuple[Descriptor, ...]
    blobs: tuple[Descriptor, ...]
    annotations: Mapping[str, str]

    @classmethod
    def parse(cls, content: bytes, served_as: str) -> "Manifest":
        """Raises ValueError if `content` is not a manifest or an index."""
        found = _Document.model_validate_json(content)
        blobs = tuple(filter(None, (found.config, *(found.layers or ()))))
        media_type = found.mediaType or served_as
        return cls(content, media_type, tuple(found.manifests), blobs, found.annotations or {})

    @classmethod
    def index(cls, children: Iterable[Descriptor], annotations: Mapping[str, str]) -> "Manifest":
        entries = [child.model_dump(exclude_none=True) for child in children]
        document = {"schemaVersion": 2, "mediaType": INDEX, "manifests": entries}
        return cls.parse(canonical_json(document | {"annotations": dict(annotations)}), INDEX)

    @property
    def digest(self) -> str:
        return digest_of(self.content)

    def described(self, config: Mapping[str, Any]) -> Descriptor:
        """The descriptor under which an index lists this image."""
        platform = {key: config[key] for key in ("architecture", "os", "variant") if key in config}
        return Descriptor(
            mediaType=self.media_type, digest=self.digest, size=len(self.content), platform=platform
        )

    def children_for(self, platform: str) -> tuple[Descriptor, ...]:
        """One platform's images, and the attestations about them."""
        images = {child.digest for child in self.children if child.runs_on == platform}
        return tuple(
            child
            for child in self.children
            if child.digest in images or (child.annotations or {}).get(_ATTESTS) in images
        )


def digest_of(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def parse_manifest(content: bytes) -> tuple[str, tuple[Layer, ...]]:
    """The digest of an image's config, and its layers. Raises ValueError for other documents."""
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


def _blob_name(digest: str) -> str:
    return f"blobs/sha256/{digest.removeprefix('sha256:')}"


def _describe(media_type: str, content: bytes) -> dict[str, Any]:
    return {"mediaType": media_type, "digest": digest_of(content), "size": len(content)}


def _header(name: str, size: int) -> bytes:
    member = tarfile.TarInfo(name)
    member.size = size
    return member.tobuf()


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def _read_layer(folder: Path, digest: str) -> Layer:
    path = folder / _blob_name(digest)
    with path.open("rb") as stream:
        start = stream.read(4)
    for magic, suffix in _COMPRESSIONS.items():
        if start.startswith(magic):
            return Layer(digest, LAYER + suffix, path.stat().st_size, path)
    return Layer.compress(path)
