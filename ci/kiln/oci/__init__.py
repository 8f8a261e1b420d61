"""OCI images and the registry client. Nothing here knows a stack or a plan."""
