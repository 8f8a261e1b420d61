"""The `ember` command. Each command imports what it needs, so `info` runs without torch."""

import argparse
import os
import sys
from typing import TYPE_CHECKING

from ember import library
from ember.errors import EmberError

if TYPE_CHECKING:
    from ember.engine import Engine

DTYPES = ("float32", "float16", "bfloat16")


def main(argv: list[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    options = _parser().parse_args(argv)
    try:
        options.command(options)
    except EmberError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        print("error: torch is missing\n  Install the build for your device.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def info(options: argparse.Namespace) -> None:
    """Load each kernel library, and say what it was built for."""
    for backend, found in library.shipped().items():
        print(f"{backend}: {found.path.name}, built for {' '.join(found.targets)}", flush=True)


def selftest(options: argparse.Namespace) -> None:
    """Run every kernel on the device, against a reference."""
    import ember.selftest

    info(options)
    if not ember.selftest.run(ember.kernels.find_device(options.device)):
        raise EmberError("a kernel gives wrong results\n  Do not use this build on this device.")


def bench(options: argparse.Namespace) -> None:
    """Time every kernel beside torch and beside a plain copy."""
    import msgspec

    import ember.bench

    report = ember.bench.run(ember.kernels.find_device(options.device), options.dtype, options.mib)
    print(msgspec.json.encode(report).decode() if options.json else report.table())


def generate(options: argparse.Namespace) -> None:
    """Continue one or more prompts, as one batch."""
    import msgspec

    from ember.sampling import Sampling

    sampling = Sampling(
        options.max_tokens, options.temperature, options.top_p, options.seed, tuple(options.stop)
    )
    engine, prompts = _engine(options), options.prompt
    if options.chat:
        prompts = [engine.tokenizer.encode_chat([{"role": "user", "content": p}]) for p in prompts]
    sequences = [engine.prepare(prompt, sampling) for prompt in prompts]
    live = len(sequences) == 1 and not options.json
    texts, reasons = dict.fromkeys(sequences, ""), {}
    for sequence, _, text, reason in engine.run(sequences):
        texts[sequence] += text
        reasons[sequence] = reason
        if live:
            print(text, end="", flush=True)
    if options.json:
        answers = [
            {"text": text, "token_ids": s.tokens[s.prompt_length :], "finish_reason": reasons[s]}
            for s, text in texts.items()
        ]
        print(msgspec.json.encode(answers).decode())
    else:
        print("" if live else "\n\n".join(texts.values()))


def serve(options: argparse.Namespace) -> None:
    """Serve a model over OpenAI's API."""
    from ember.server import Server, listen

    with listen(options.host, options.port) as listener:
        Server(_engine(options), options.name or options.model).run(listener)


def health(options: argparse.Namespace) -> None:
    """Succeed if a server answers. It is the image's health check."""
    from ember.health import ask

    print(ask(options.host, options.port))


def _engine(options: argparse.Namespace) -> "Engine":
    from ember.engine import Engine

    return Engine(
        options.model,
        device=options.device,
        dtype=options.dtype,
        cache_tokens=options.cache_tokens,
        max_batch=options.max_batch,
    )


def _count(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 1 to {2**31 - 1}")
    return int(text)


def _utf8(text: str) -> str:
    try:
        return text.encode().decode()
    except UnicodeError:
        raise argparse.ArgumentTypeError("it is not valid UTF-8") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ember", description="A small Llama inference engine.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (generate, serve, health, selftest, bench, info):
        sub = commands.add_parser(
            command.__name__,
            help=command.__doc__,
            description=command.__doc__,
            formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        )
        sub.set_defaults(command=command)
        add = sub.add_argument
        if command not in (info, health):
            add("--device", default="auto", help="cpu, cuda or cuda:N; auto takes a GPU if any")
        if command in (generate, serve):
            add("model", help="a Hugging Face name, a folder, or demo for a tiny random model")
            add(
                "--dtype",
                choices=("auto", *DTYPES),
                default="auto",
                help="auto is the checkpoint's on a GPU, and float32 on a CPU",
            )
            add("--cache-tokens", type=_count, default=32768, help="the KV cache's size")
            add("--max-batch", type=_count, default=64, help="sequences that run at once")
        if command is generate:
            add("prompt", nargs="+", type=_utf8, help="the text to continue")
            add("--chat", action="store_true", help="send each prompt as a user's message")
            add("--max-tokens", type=_count, default=128, help="the answer's greatest length")
            add("--temperature", type=float, default=0.0, help="0 takes the likeliest token")
            add("--top-p", type=float, default=1.0, help="the share of probability to draw from")
            add("--seed", type=int, help="makes sampling repeatable")
            add("--stop", action="append", default=[], help="end before this text; repeatable")
        if command in (serve, health):
            host, port = os.environ.get("EMBER_HTTP_HOST"), os.environ.get("EMBER_HTTP_PORT")
            add("--host", default=host or "127.0.0.1", help="its address, or $EMBER_HTTP_HOST")
            add("--port", type=int, default=port or 8000, help="or $EMBER_HTTP_PORT; 0 is any")
        if command is serve:
            add("--name", help="the model's name in the API, if not the one given")
        if command is bench:
            add("--dtype", choices=DTYPES, default="bfloat16", help="the element type")
            add("--mib", type=_count, help="a tensor's size; else over 4 times a GPU's L2, or 32")
        if command in (generate, bench):
            add("--json", action="store_true", help="print one JSON document")
    return parser
