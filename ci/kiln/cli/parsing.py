"""Two forms of argument that Typer cannot declare."""

from typing import Any

from typer.core import TyperCommand


class WithBareUpdate(TyperCommand):
    """`--update` without a name stands for `--update '*'`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        pairs = zip(args, [*args[1:], "-"], strict=False)
        words = ["--update=*" if a == "--update" and b.startswith("-") else a for a, b in pairs]
        return super().parse_args(ctx, words)


class WithArguments(TyperCommand):
    """Only what follows `--` goes to `arguments`, even if an earlier argument is left out."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:end])
        if ctx.params.get("arguments") and not ctx.resilient_parsing:
            ctx.fail(f"Put -- before the command's arguments: {' '.join(ctx.params['arguments'])}")
        ctx.params["arguments"] = args[end + 1 :]
        return rest
