"""Takes what was built to its users: images, the wheel index and PyPI."""
