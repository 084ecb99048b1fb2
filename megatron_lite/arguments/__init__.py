"""Parses flags into frozen configs. Imports no torch, so that errors are reported at once."""
