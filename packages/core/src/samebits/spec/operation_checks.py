"""What an operation must satisfy beyond the shape of its YAML."""

from collections.abc import Iterator, Mapping

from samebits.arrays import dtypes
from samebits.errors import SpecError
from samebits.spec import expressions
from samebits.spec.operation import LEADING, Operation


def check_operation(operation: Operation, operations: Mapping[str, Operation]) -> None:
    for problem in _problems(operation, operations):
        raise SpecError(f"operations/{operation.name}.yaml: {problem}")


def _problems(operation: Operation, operations: Mapping[str, Operation]) -> Iterator[str]:
    if operation.inherits is not None and operation.inherits not in operations:
        yield f"it inherits {operation.inherits}, which is not an operation"
    elif operation.inherits is not None and operations[operation.inherits].inherits:
        yield f"it inherits {operation.inherits}, which itself inherits"
    if not operation.results and not operation.mutates:
        yield "it has no result, and mutates nothing"
    if operation.namespace and operation.results.keys() - {"out"}:
        yield "a public operation has at most one result, named out"
    for name in set(operation.mutates) - operation.operands.keys():
        yield f"it mutates {name}, which is not an operand"
    for name, constant in operation.constants.items():
        if [constant.value, constant.log2, constant.f32].count(None) != 2:
            yield f"constant {name} needs either value or log2 or f32"

    sizes, named = set(), {*operation.attributes}
    for name, each in (*operation.operands.items(), *operation.results.items()):
        if LEADING in each.shape[1:]:
            yield f"in the shape of {name}, {LEADING} must come first"
        listed = {each.dtype} if isinstance(each.dtype, str) else set(each.dtype)
        if "array" in each.forms and not (listed and listed <= {"floats", *dtypes.MOVABLE, *named}):
            yield f"the dtype of {name} must be dtypes, or name an earlier operand or an attribute"
        if name in operation.operands:
            named.add(name)
            sizes |= {size for size in each.shape if isinstance(size, str)} - {LEADING}
    for size in (size for size in sizes if not size.isidentifier()):
        yield f"{size} is an operand's size, and so must be a name"
    for size in {limit.size for limit in operation.limits} - sizes:
        yield f"a limit is on {size}, which is not a size"

    inherited = operations.get(operation.inherits or "", operation)
    known = sizes | named | operation.constants.keys() | inherited.constants.keys()
    used = [size for each in operation.results.values() for size in each.shape]
    used += [limit.most for limit in operation.limits]
    for each_test in operation.requires:
        used += [each_test.test, expressions.as_expression(each_test.otherwise)]
    for expression in used:
        try:
            if unknown := expressions.names(expression) - known:
                yield f"{expression} uses {min(unknown)}, which the signature does not define"
        except SyntaxError as error:
            yield f"{expression} is not an expression: {error.msg}"
