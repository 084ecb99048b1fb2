"""A user's own `torch.optim` optimizer, over the parameter store's master weights."""
