"""Work in other processes, and what travels to and from them."""
