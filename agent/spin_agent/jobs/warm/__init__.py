"""The agent's side of warm starts. worker/warm describes the whole."""
