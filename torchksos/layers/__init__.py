"""The modules that users put in networks."""
