"""The jobs, as typed functions: extract, train, evaluate, and those built on them."""
