"""The emulator as a gRPC service."""
