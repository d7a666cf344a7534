"""This folder runs the services as processes: it builds their command lines, starts them and ends them."""
