"""A client for the OCI distribution specification. Layers are the engine's to move."""
