"""`make gpu-check`: everything that needs a GPU, in parts that each have a time limit."""
