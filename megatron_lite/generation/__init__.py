"""Text generation: prompts, decoding with a key-value cache, sampling, and the terminal."""
