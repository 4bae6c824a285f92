"""Text and HTML for people to read. Nothing here computes anything statistical."""
