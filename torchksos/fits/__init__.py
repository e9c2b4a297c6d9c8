"""What a layer returns: predictions, their extension beyond the domain, and certificates."""
