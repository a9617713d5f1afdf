"""The image, the manifests, and the scripts that generate some of them. Not part of the wheel."""
