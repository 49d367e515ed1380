"""ATen's operators. A function takes the arguments of its operator's schema, in their order."""
