"""A static wheel index, in a folder or in S3."""
