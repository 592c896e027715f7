"""Auricle's Phi-4 audio encoder inside other libraries' models."""
