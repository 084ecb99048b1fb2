"""From flags to frozen configs. Imports no torch, so that mistakes are answered at once."""
