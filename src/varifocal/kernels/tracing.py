"""Turning tensor code on one short row into a function of plain floats that also gives its gradient.

So the box losses are written once, as PyTorch code, and still compile to one loop.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class _Step(NamedTuple):
    value: str
    partials: list[tuple[str, str]]  # each operand's name, and the value's derivative with respect to it


def _operation(value: str, *partials: str) -> Callable[..., Row]:
    """A method, from expressions in the operands `{0}` and `{1}` and the result `{out}`."""

    def record(row: Row, *others: Row | float) -> Row:
        results = []
        for column, name in enumerate(row.names):
            operands = [name, *(_name_at(other, column) for other in others)]
            out = f"v{len(row.tape)}"
            derivatives = [partial.format(*operands, out=out) for partial in partials]
            row.tape[out] = _Step(value.format(*operands), list(zip(operands, derivatives)))
            results.append(out)
        return Row(row.tape, results)

    return record


def _name_at(operand: Row | float, column: int) -> str:
    if isinstance(operand, Row):
        return operand.names[column]
    return repr(float(operand))


def _extreme(beats: str) -> Callable[..., Row]:
    """As in PyTorch, a NaN wins and a tie shares the gradient."""
    shares = (f"where({a} {beats} {b}, 1.0, where({a} == {b}, 0.5, 0.0))" for a, b in (("{0}", "{1}"), ("{1}", "{0}")))
    return _operation(f"where(({{0}} {beats} {{1}}) | ({{0}} != {{0}}), {{0}}, {{1}})", *shares)


class Row:
    """Stands in for a tensor, of which it holds the last axis, and writes down what is done to it."""

    def __init__(self, tape: dict[str, _Step], names: list[str]) -> None:
        self.tape = tape
        self.names = names

    __add__ = __radd__ = _operation("{0} + {1}", "1.0", "1.0")
    __sub__ = _operation("{0} - {1}", "1.0", "-1.0")
    __rsub__ = _operation("{1} - {0}", "-1.0", "1.0")
    __mul__ = __rmul__ = _operation("{0} * {1}", "{1}", "{0}")
    __truediv__ = _operation("{0} / {1}", "1.0 / {1}", "-{out} * (1.0 / {1})")
    __gt__ = _operation("where({0} > {1}, 1.0, 0.0)")
    minimum = _extreme("<")
    maximum = _extreme(">")
    clamp_min = _operation("where({0} < {1}, {1}, {0})", "where({0} < {1}, 0.0, 1.0)")
    relu = _operation("where({0} < 0.0, 0.0, {0})", "where({0} > 0.0, 1.0, 0.0)")
    square = _operation("{0} * {0}", "2.0 * {0}")
    log = _operation("log({0}) + 0.0 * {0}", "1.0 / {0}")  # the product keeps a NaN
    atan = _operation("atan({0})", "1.0 / (1.0 + {0} * {0})")
    detach = _operation("{0}")

    def split(self, size: int, _: int) -> list[Row]:
        return [Row(self.tape, self.names[start : start + size]) for start in range(0, len(self.names), size)]

    def unbind(self, axis: int) -> list[Row]:
        return self.split(1, axis)

    def sum(self, axis: int) -> Row:
        first, *others = self.unbind(axis)
        return sum(others, first)


def with_gradient(function: Callable[..., Any], width: int) -> Callable[..., Any]:
    """`function(a, b, eps)` of two rows, as `f(*a, *b, eps) -> (value, *gradient of a)`.

    The new function calls `where`, `log` and `atan`, which its compiler must supply.
    """
    tape: dict[str, _Step] = {}
    a = [f"a{column}" for column in range(width)]
    b = [f"b{column}" for column in range(width)]
    (result,) = function(Row(tape, a), Row(tape, b), Row(tape, ["eps"])).names
    lines = [f"{name} = {step.value}" for name, step in tape.items()]

    # Reverse-mode differentiation: each name's gradient is the sum of a term from each of its uses.
    terms = {result: ["1.0"]}
    for name, step in reversed(tape.items()):
        if name in terms:
            lines.append(f"d{name} = {' + '.join(terms[name])}")
            for operand, partial in step.partials:
                terms.setdefault(operand, []).append(f"d{name} * ({partial})")
    gradient = [" + ".join(terms[name]) for name in a]
    lines.append(f"return {result}, {', '.join(gradient)}")

    namespace: dict[str, Any] = {"__name__": __name__}
    exec("\n    ".join([f"def {function.__name__}({', '.join(a + b)}, eps):", *lines]), namespace)
    return namespace[function.__name__]
