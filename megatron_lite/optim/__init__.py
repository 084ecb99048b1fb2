"""The optimizer, the fp16 loss scale, and checks on the numbers that they produce."""
