"""recado in other frameworks. Each is imported by name, and needs its extra."""
