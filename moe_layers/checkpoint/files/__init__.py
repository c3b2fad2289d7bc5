"""File formats. Reading one runs none of its code, and loads no tensor until it is used."""
