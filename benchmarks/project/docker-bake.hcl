# A JSON object with the images that the toolchain and the system start from.
variable "IMAGES" {}
variable "VERSION" {}
variable "CMAKE_ARGS" { default = "" }
variable "REPOSITORY" {}
variable "BASE_HASH" { default = "" }
# The folders in inputs/, and the stages to build.
variable "INPUTS" {}
variable "STAGES" {}
variable "GPUS" { default = "" }
# Set on a developer's machine, which keeps its images and its cache to itself.
variable "LOCAL" { default = false }

function "image" {
  params = [tag]
  result = [
    LOCAL ? "type=image,name=${REPOSITORY}:${tag},compression=zstd" :
    "type=image,name=${REPOSITORY}:${tag},push=true,unpack=false,compression=zstd,oci-mediatypes=true"
  ]
}

target "_common" {
  network = "host"
  args    = { GPUS = GPUS, VERSION = VERSION, CMAKE_ARGS = CMAKE_ARGS }
  contexts = merge(
    { for name, image in jsondecode(IMAGES) : name => "docker-image://${image}" },
    { for name in split(",", INPUTS) : name => "inputs/${name}" },
  )
  secret = [for name in ["kiln-settings", "kiln-ca", "sccache"] : "id=${name},src=secrets/${name}"]
}

# Tuned Bake: every stage is kept in a registry cache.

target "tuned" {
  name       = "tuned-${stage}"
  matrix     = { stage = split(",", STAGES) }
  inherits   = ["_common"]
  target     = stage
  cache-from = LOCAL ? [] : [for each in split(",", STAGES) : "type=registry,ref=${REPOSITORY}:cache-${each}"]
  cache-to   = LOCAL ? [] : ["type=registry,ref=${REPOSITORY}:cache-${stage},mode=max,compression=zstd"]
  output     = stage == "wheels" ? ["type=local,dest=out/wheels"] : image("cpu")
}

# The monolith: the base is built and pushed under one hash, and then replaces its stages.

target "foundation" {
  name     = "monolith-${stage}"
  matrix   = { stage = ["toolchain", "base-wheels", "base"] }
  inherits = ["_common"]
  target   = stage
  output   = image("${BASE_HASH}-${stage}")
}

target "monolith" {
  name     = "monolith-${stage}"
  matrix   = { stage = split(",", STAGES) }
  inherits = ["_common"]
  target   = stage
  contexts = BASE_HASH == "" ? {} : {
    toolchain     = "docker-image://${REPOSITORY}:${BASE_HASH}-toolchain"
    base-wheels   = "docker-image://${REPOSITORY}:${BASE_HASH}-base-wheels"
    build-msgspec = "docker-image://${REPOSITORY}:${BASE_HASH}-base-wheels"
    base          = "docker-image://${REPOSITORY}:${BASE_HASH}-base"
  }
  output = stage == "wheels" ? ["type=image,name=localhost/wheels"] : image("cpu")
}
