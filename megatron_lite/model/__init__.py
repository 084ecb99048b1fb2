"""The GPT model, built one pipeline stage at a time."""
