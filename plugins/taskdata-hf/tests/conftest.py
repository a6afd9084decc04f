import os

# Read when the libraries are imported. The tests use local files alone.
os.environ["HF_HUB_OFFLINE"] = "1"
