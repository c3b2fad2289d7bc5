"""`moe-layers report`: runs as one HTML page that needs no other file."""
