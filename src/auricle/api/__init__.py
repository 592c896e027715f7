"""Transcription and chat: the one path that the library, the command line and the server share."""
