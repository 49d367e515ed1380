"""One function an op, for both spellings. Its positional parameters are the operands of Paddle 3, in their order."""
