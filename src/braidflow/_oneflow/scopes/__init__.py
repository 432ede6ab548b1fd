"""OneFlow's sessions, symbols and scope contexts."""
