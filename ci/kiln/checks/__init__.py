"""The checks that an artifact must pass before it is stored or pushed."""
