"""Terminal, HTML, table and tracker output."""
