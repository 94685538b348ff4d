"""The functions that start a Pipe from files. Each loads its libraries when called."""
