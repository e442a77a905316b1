"""A model's computation as plain data: values, the operations on them, and the graph of both."""
