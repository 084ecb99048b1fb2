"""The executor of pipeline plans."""
