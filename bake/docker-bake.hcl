# What every kiln target inherits. `kiln bake VARIANT` prints the targets themselves:
#
#   kiln bake rocm > rocm.json
#   docker buildx bake -f bake/docker-bake.hcl -f rocm.json

variable "KILN_REGISTRY" {
  description = "The registry, or registry and namespace, that images are named for"
  default     = "localhost"
}

variable "KILN_OUT" {
  description = "Wheels are written to KILN_OUT/VARIANT/wheels"
  default     = "dist"
}

variable "KILN_NETWORK" {
  description = "The network of build containers; host needs --allow=network.host"
  default     = "default"
}

variable "KILN_REVISION" {
  description = "The commit, for the images' labels"
  default     = null
}

variable "KILN_SOURCE_URL" {
  description = "The repository's address, for the images' labels"
  default     = null
}

variable "KILN_CACHE_READS" {
  description = "The scopes of the layer caches to read, which ci.hcl sets"
  default     = []
}

variable "KILN_CACHE_WRITES" {
  description = "Those to write"
  default     = []
}

function "cache_from" {
  params = [layer]
  result = [for scope in KILN_CACHE_READS : "type=registry,ref=${scope}--${layer}"]
}

# A cache that cannot be written must not cost the build. ECR takes only an image manifest.
function "cache_to" {
  params = [layer]
  result = [
    for scope in KILN_CACHE_WRITES :
    "type=registry,ref=${scope}--${layer},compression=zstd,oci-mediatypes=true,image-manifest=true,ignore-error=true"
  ]
}

target "_common" {
  network = KILN_NETWORK
  output  = ["type=cacheonly"]
}

target "_layer" {
  inherits   = ["_common"]
  dockerfile = "layer.Dockerfile"
}

target "_step" {
  inherits   = ["_common"]
  dockerfile = "step.Dockerfile"
  target     = "output"
}

target "_need" {
  inherits   = ["_common"]
  dockerfile = "need.Dockerfile"
}

target "_stamp" {
  inherits   = ["_common"]
  dockerfile = "stamp.Dockerfile"
}

target "_wheel" {
  inherits   = ["_common"]
  dockerfile = "wheel.Dockerfile"
}

target "_image" {
  inherits = ["_common"]
  output   = ["type=image"]
  labels = {
    "org.opencontainers.image.revision" = KILN_REVISION
    "org.opencontainers.image.source"   = KILN_SOURCE_URL
  }
}
