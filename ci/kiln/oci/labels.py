"""What kiln adds to an image's configuration."""

# The digest of the system image that an image was assembled on.
SYSTEM_LABEL = "kiln.system"
# The key of a system image's config that lists its packages. It would not fit in a label.
PACKAGES = "kiln.packages"
# The key that lists its binaries for another CPU, if it has any that need an excuse.
FOREIGN = "kiln.foreign"
# The key that describes its folders, for a layer that puts files into them: see oci/folders.py.
FOLDERS = "kiln.folders"
