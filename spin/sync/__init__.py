"""Moving files: from the project to the nodes, between nodes, and back."""
