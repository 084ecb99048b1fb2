"""The proof that a parallel layout computes what one process does."""
