"""The sets on which constraints hold."""
