"""The body of each command. It runs on an `Environment`: the host's, or the Dagger module's."""
