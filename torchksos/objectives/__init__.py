"""One call's rows, loss and ridge, in features."""
