"""Reaching nodes. A transport opens a byte pipe to a node's agent; everything above it is the same for all."""
