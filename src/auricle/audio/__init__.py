"""From bytes of any container to pieces of speech at 16 kHz. Nothing here imports PyTorch."""

SAMPLE_RATE = 16_000
