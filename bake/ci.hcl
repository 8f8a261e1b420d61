# Layer caches in a registry. `kiln build --layer-cache REPO` sets these variables from CI's own.
#
#   docker buildx bake -f bake/docker-bake.hcl -f bake/ci.hcl -f rocm.json
#
# A pull request writes only under its number, and a side branch under its name. Main reads neither.

variable "KILN_LAYER_CACHE" {
  description = "The repository that holds the caches"
  default     = ""
}

variable "KILN_PULL_REQUEST" {
  description = "The pull request's number, if this is one"
  default     = ""
}

variable "KILN_BRANCH" {
  description = "The branch that is built, or that the pull request is to be merged into"
  default     = ""
}

variable "KILN_COMMIT" {
  default = ""
}

variable "KILN_PARENT_COMMIT" {
  default = ""
}

variable "KILN_MAIN_BRANCH" {
  default = "main"
}

# The hash keeps a/b apart from a-b.
function "scope" {
  params = [kind, name]
  result = KILN_LAYER_CACHE == "" || name == "" ? "" : format(
    "%s:%s-%s-%s", KILN_LAYER_CACHE, kind,
    substr(regex_replace(name, "[^A-Za-z0-9_.]", "-"), 0, 40), substr(sha256(name), 0, 12)
  )
}

KILN_CACHE_READS = distinct(compact([
  scope("pr", KILN_PULL_REQUEST),
  scope("branch", KILN_BRANCH),
  scope("commit", KILN_PARENT_COMMIT),
  scope("branch", KILN_MAIN_BRANCH),
]))

KILN_CACHE_WRITES = compact(
  KILN_PULL_REQUEST != ""
  ? [scope("pr", KILN_PULL_REQUEST)]
  : [scope("branch", KILN_BRANCH), KILN_BRANCH == KILN_MAIN_BRANCH ? scope("commit", KILN_COMMIT) : ""]
)
