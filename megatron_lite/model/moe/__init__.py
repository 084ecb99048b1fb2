"""Mixture of experts: the router, the token dispatcher, the experts and their statistics."""
