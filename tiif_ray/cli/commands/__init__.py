"""One module a command. Each has a Typer `app`, and imports its heavy parts when it runs."""
