"""What this machine has: engines, mirrors, logins, folders, git and the CI job around kiln."""
