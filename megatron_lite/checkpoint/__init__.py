"""Our checkpoint format, and the import and export of other formats."""
