"""Conversations for supervised fine-tuning: from a user's rows to packed batches."""
