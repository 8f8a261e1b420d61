"""As much of GitHub's expressions as the workflows use, by the rules of its docs."""

import json
import re

_TOKEN = re.compile(r"'[^']*'|\d+|[A-Za-z_][\w.*-]*|[!=]=|&&|\|\||\S")
_FUNCTIONS = {
    "always": lambda: True,
    "cancelled": lambda: False,
    "contains": lambda listed, item: item in (listed or ""),
    "fromJSON": lambda text: json.loads(as_text(text)),
    "join": lambda items, between: between.join(items),
}


def is_true(value):
    """An array is true even when it is empty."""
    return isinstance(value, list) or bool(value)


def as_text(value):
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def filled(value, known):
    return evaluate(value, known) if isinstance(value, str) and value.startswith("${{") else value


def evaluate(expression, known):
    """`known` has each value under its whole name, such as `inputs.version`."""
    tokens = _TOKEN.findall(expression.removeprefix("${{").removesuffix("}}"))

    def take(*wanted):
        return tokens.pop(0) if tokens and tokens[0] in wanted else None

    # Each returns a function, because && and || leave their right side alone where they can.
    def either():
        left = both()
        if not take("||"):
            return left
        right = either()
        return lambda: value if is_true(value := left()) else right()

    def both():
        left = compared()
        if not take("&&"):
            return left
        right = both()
        return lambda: right() if is_true(value := left()) else value

    def compared():
        left = operand()
        if not (sign := take("==", "!=")):
            return left
        right = operand()
        return lambda: (as_text(left()).lower() == as_text(right()).lower()) == (sign == "==")

    def operand():
        if take("!"):
            inner = operand()
            return lambda: not is_true(inner())
        start, indices = atom(), []
        while take("["):
            indices.append(int(tokens.pop(0)))
            assert take("]")

        def indexed():
            value = start()
            for index in indices:
                value = value[index] if isinstance(value, list) and index < len(value) else None
            return value

        return indexed

    def atom():
        if (token := tokens.pop(0)) == "(":
            inner = either()
            assert take(")")
            return inner
        if token.startswith("'"):
            return lambda: token[1:-1]
        if not take("("):
            return lambda: True if token == "true" else known.get(token)
        arguments = []
        while not take(")"):
            arguments.append(either())
            take(",")
        return lambda: _FUNCTIONS[token](*(each() for each in arguments))

    whole = either()
    assert not tokens
    return whole()
