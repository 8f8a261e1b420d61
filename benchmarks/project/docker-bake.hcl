variable "PARENT" {}
variable "REPOSITORY" {}
variable "BASE_HASH" { default = "" }

function "pushed" {
  params = [tag]
  result = ["type=image,name=${REPOSITORY}:${tag},push=true,unpack=false,compression=zstd,oci-mediatypes=true"]
}

target "_common" {
  network = "host"
  contexts = merge(
    { parent = "docker-image://${PARENT}" },
    { for name in ["toolchain-recipe", "system-recipe", "brotli", "hiredis", "msgspec", "regex"] : name => "inputs/${name}" },
  )
  secret = [for name in ["kiln-settings", "kiln-ca", "sccache"] : "id=${name},src=secrets/${name}"]
}

# Tuned Bake: every stage is kept in a registry cache.

target "tuned" {
  name       = "tuned-${stage}"
  matrix     = { stage = ["wheels", "runtime"] }
  inherits   = ["_common"]
  target     = stage
  cache-from = [for each in ["wheels", "runtime"] : "type=registry,ref=${REPOSITORY}:cache-${each}"]
  cache-to   = ["type=registry,ref=${REPOSITORY}:cache-${stage},mode=max,compression=zstd"]
  output     = stage == "wheels" ? ["type=local,dest=out/wheels"] : pushed("cpu")
}

# The monolith: the base is built and pushed under one hash, and then replaces its stages.

target "foundation" {
  name     = "monolith-${stage}"
  matrix   = { stage = ["toolchain", "base-wheels", "base"] }
  inherits = ["_common"]
  target   = stage
  output   = pushed("${BASE_HASH}-${stage}")
}

target "monolith" {
  name     = "monolith-${stage}"
  matrix   = { stage = ["wheels", "runtime"] }
  inherits = ["_common"]
  target   = stage
  contexts = {
    toolchain     = "docker-image://${REPOSITORY}:${BASE_HASH}-toolchain"
    base-wheels   = "docker-image://${REPOSITORY}:${BASE_HASH}-base-wheels"
    build-msgspec = "docker-image://${REPOSITORY}:${BASE_HASH}-base-wheels"
    base          = "docker-image://${REPOSITORY}:${BASE_HASH}-base"
  }
  output = stage == "wheels" ? ["type=image,name=localhost/wheels"] : pushed("cpu")
}
