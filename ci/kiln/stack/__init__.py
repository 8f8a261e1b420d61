"""What a user writes: the stack file, and the lock that pins it."""
