"""The model described once, and how a layout splits it into stages and ranks. Imports no torch."""
