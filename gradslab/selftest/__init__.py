"""`gradslab selftest`: proves the library on the devices at hand."""
