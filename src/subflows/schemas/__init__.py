"""Output schemas: compiling them, and reading or inventing an answer that fits one."""
