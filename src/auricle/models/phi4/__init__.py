"""Phi-4-multimodal's speech path: a conformer that feeds a Phi-4-mini decoder."""
