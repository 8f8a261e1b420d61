"""Takes what was built to its users: staged images, their public names, and PyPI."""
