from nodes import computers, machines  # noqa: F401
