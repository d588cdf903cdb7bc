"""How memory and compile time grow with the length and with the chips."""
