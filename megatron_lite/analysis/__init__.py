"""Reads the output of runs, to compare them and to plot them. Needs no torch."""
