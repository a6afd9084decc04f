"""What `taskdata prepare` writes: manifests and binarised text."""
