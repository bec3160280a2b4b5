"""`qcomm bench`: times each codec on this fleet."""
