"""A network with operators in it, as a program: plans, with the launches of the operators between them."""
