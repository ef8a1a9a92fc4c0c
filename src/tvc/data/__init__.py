"""Reading problems and responses: from files as people save them, and from the hub."""
