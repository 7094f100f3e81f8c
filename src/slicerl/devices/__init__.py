"""What this host's accelerators are, and how a mesh is laid over them."""
