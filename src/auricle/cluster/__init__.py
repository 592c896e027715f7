"""The server's app as a Ray Serve deployment. Ray routes requests, and replaces replicas and nodes."""
