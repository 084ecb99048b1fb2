"""LoRA adapters in checkpoints: their base, merging them into it, and PEFT's format."""
