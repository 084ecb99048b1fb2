"""Decisions as pure functions of the config. Imports no torch."""
