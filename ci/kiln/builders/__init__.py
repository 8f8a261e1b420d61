"""The two ways to run a step: Dagger and Buildx Bake."""
