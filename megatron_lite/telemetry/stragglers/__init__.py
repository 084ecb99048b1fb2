"""The straggler detector: which ranks slow the job down, why, and by how much."""
