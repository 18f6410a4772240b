"""Turning tensor code on one short row into a function of plain floats that also gives its gradient.

So the box losses are written once, as PyTorch code, and still compile to one loop.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class _Step(NamedTuple):
    value: str
    slopes: list[tuple[str, str]]  # each operand's name, and the value's slope with respect to it


def _operation(value: str, *slopes: str) -> Callable[..., Row]:
    """A method, from expressions in the operands `{0}` and `{1}` and the result `{out}`."""

    def record(*operands: Any) -> Row:
        tape, width, names = operands[0].tape, len(operands[0].names), []
        columns = (each.names if isinstance(each, Row) else [repr(float(each))] * width for each in operands)
        for own in zip(*columns, strict=True):
            names.append(out := f"v{len(tape)}")
            tape[out] = _Step(value.format(*own), [(n, s.format(*own, out=out)) for n, s in zip(own, slopes)])
        return Row(tape, names)

    return record


def _extreme(beats: str) -> Callable[..., Row]:
    """As in PyTorch, a NaN wins and a tie shares the gradient."""
    shares = (f"where({a} {beats} {b}, 1.0, where({a} == {b}, 0.5, 0.0))" for a, b in (("{0}", "{1}"), ("{1}", "{0}")))
    return _operation(f"where(({{0}} {beats} {{1}}) | ({{0}} != {{0}}), {{0}}, {{1}})", *shares)


class Row:
    """Stands in for a tensor, of which it holds the last axis, and writes down what is done to it."""

    def __init__(self, tape: dict[str, _Step], names: list[str]) -> None:
        self.tape, self.names = tape, names

    __add__ = __radd__ = _operation("{0} + {1}", "1.0", "1.0")
    __sub__ = _operation("{0} - {1}", "1.0", "-1.0")
    __rsub__ = _operation("{1} - {0}", "-1.0", "1.0")
    __mul__ = __rmul__ = _operation("{0} * {1}", "{1}", "{0}")
    __truediv__ = _operation("{0} / {1}", "1.0 / {1}", "-{out} * (1.0 / {1})")
    __gt__ = _operation("where({0} > {1}, 1.0, 0.0)")
    minimum, maximum = _extreme("<"), _extreme(">")
    clamp_min = _operation("where({0} < {1}, {1}, {0})", "where({0} < {1}, 0.0, 1.0)")
    relu = _operation("where({0} < 0.0, 0.0, {0})", "where({0} > 0.0, 1.0, 0.0)")
    square = _operation("{0} * {0}", "2.0 * {0}")
    log = _operation("log({0}) + 0.0 * {0}", "1.0 / {0}")  # the product keeps a NaN
    atan = _operation("atan({0})", "1.0 / (1.0 + {0} * {0})")
    detach = _operation("{0}")

    def __getitem__(self, index: tuple[Any, slice]) -> Row:
        return Row(self.tape, self.names[index[-1]])

    def unbind(self, _: int) -> list[Row]:
        return [Row(self.tape, [name]) for name in self.names]

    def sum(self, axis: int) -> Row:
        first, *others = self.unbind(axis)
        return sum(others, first)


def with_gradient(function: Callable[[Any, Any], Any], width: int) -> Callable[..., Any]:
    """`function(a, b)` of two rows as `f(*a, *b) -> (value, *gradient of a)`, over `where`, `log` and `atan`."""
    tape: dict[str, _Step] = {}
    a, b = ([f"{row}{place}" for place in range(width)] for row in "ab")
    (result,) = function(Row(tape, a), Row(tape, b)).names
    lines, pulls = [f"{name} = {step.value}" for name, step in tape.items()], {result: ["1.0"]}
    for name, step in reversed(tape.items()):
        if name in pulls:
            lines.append(f"d{name} = {' + '.join(pulls[name])}")
            for operand, slope in step.slopes:
                pulls.setdefault(operand, []).append(f"d{name} * ({slope})")
    lines.append(f"return {result}, {', '.join(' + '.join(pulls[name]) for name in a)}")
    names: dict[str, Any] = {"__name__": __name__}
    exec("\n    ".join([f"def {function.__name__}({', '.join(a + b)}):", *lines]), names)
    return names[function.__name__]
