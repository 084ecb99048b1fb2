"""Checkpoint folders, manifests and Hugging Face configs. Imports no torch."""
