"""Starting jobs, finding them again, and following them."""
