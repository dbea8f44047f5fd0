"""Find, load, select and order patches."""
