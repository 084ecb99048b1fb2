"""Reading what finished runs left behind, to compare them and to draw them. Needs no torch."""
