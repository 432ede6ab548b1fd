from user_shell import shell  # noqa: F401
