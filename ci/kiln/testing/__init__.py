"""`kiln test`: runs a stack's test areas and benchmarks in an image, and compares two images."""
