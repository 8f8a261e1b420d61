"""`kiln pipeline`: a stack's CI jobs, and the pipelines of Buildkite and GitHub."""
