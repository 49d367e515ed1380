"""Choose where each call of a graph runs, and build the parts into one program."""
