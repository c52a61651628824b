"""The Ray executor: the only package that imports Ray."""
