"""Graceful stops on signals and time limits, and detection of the rank that hangs or fails."""
