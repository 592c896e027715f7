"""The models. Specs and prompts import no PyTorch: only the engine's process loads it."""
