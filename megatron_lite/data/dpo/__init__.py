"""Preference pairs: their rows, their tokens, and the DPO loss. The rest is SFT's."""
