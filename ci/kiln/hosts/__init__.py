"""CI hosts: what started a build, its jobs, and the pipelines of Buildkite and GitHub."""
