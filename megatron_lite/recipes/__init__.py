"""One module for each recipe, which builds its `Workload`: batches and evaluation sets."""
