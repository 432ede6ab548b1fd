"""OneFlow's own interfaces and conventions, above the compiler."""
