"""A directory that is put on a command's PYTHONPATH. It must hold no other module."""
