"""`qcomm check`: tries a config's collectives on this fleet, against exact results."""
