"""LoRA adapters: reading peft's files, and adding each sequence's own update to a batch."""
