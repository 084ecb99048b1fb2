"""Tokenizers, datasets and batches."""
