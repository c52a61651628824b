"""What is left to do, and who does it where. Pure: no Ray, no I/O, no clock."""
