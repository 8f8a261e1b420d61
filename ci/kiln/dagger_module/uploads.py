"""What a call leaves out when it uploads a checkout."""


def _only_indexes(git: str) -> list[str]:
    """Patterns for a .git folder. A submodule may itself be named "index"."""
    return [
        f"{git}*",
        f"!{git}**/index",
        f"{git}**/index/*",
        f"!{git}**/index/index",
        f"!{git}**/info/exclude",
    ]


LARGE = [
    "**/.venv",
    "**/.kiln",
    "**/.*_cache",
    "**/__pycache__",
    "dist/**/*.whl",
    "dist/**/*.tar*",
]
NOT_SOURCE = [*_only_indexes("**/.git/"), *LARGE]
NOT_INDEX = _only_indexes("")
