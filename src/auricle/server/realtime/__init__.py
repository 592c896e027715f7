"""/v1/realtime: transcription sessions over a WebSocket."""
