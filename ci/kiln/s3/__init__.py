"""A client for S3 and the servers that speak its protocol. It knows no plan and no store."""
