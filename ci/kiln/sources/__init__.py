"""Where source code comes from: folders, git repositories and package indices."""
