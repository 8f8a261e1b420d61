"""What an artifact must pass before it is stored or pushed. Each gate reads the artifact."""
