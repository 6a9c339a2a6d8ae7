"""The rules for a value: one alternative for each of its shapes."""

from functools import partial

from bulkhead.guides.frontends.schema.arrays import ArrayRules
from bulkhead.guides.frontends.schema.builder import Builder, JsonSyntax, as_lexeme
from bulkhead.guides.frontends.schema.objects import ObjectRules
from bulkhead.guides.frontends.schema.shapes import Arrays, Constants, Numbers, Objects, Strings, Values
from bulkhead.guides.ir.expressions import Expr, alt


def write_values(builder: Builder, values: Values) -> Expr:
    shapes, path = builder.shapes(values), values.path
    options = [as_lexeme(builder.constant_texts([shape for shape in shapes if isinstance(shape, Constants)]))]
    for shape in shapes:
        if isinstance(shape, Strings):
            options.append(builder.syntax.string(builder, shape, f"pattern, format, length or x-quote at {path}"))
        elif isinstance(shape, Numbers):
            options.append(builder.number(shape, path))
        elif not isinstance(shape, Constants):
            options.append(container(builder, shape, values))
    return alt(*options)


def write_arguments(builder: Builder, values: Values, syntax: JsonSyntax) -> Expr:
    """An object whose own properties are in another syntax than what they contain."""
    objects = (shape for shape in builder.evaluator.shapes(values) if isinstance(shape, Objects))
    return alt(*(ObjectRules(builder, shape, values.path, syntax).write() for shape in objects))


def container(builder: Builder, shape: Arrays | Objects, values: Values) -> Expr:
    """`shape` is one of those of `values`."""
    return builder.rule(shape, partial(_write_container, builder, shape, values.path))


def _write_container(builder: Builder, shape: Arrays | Objects, path: str) -> Expr:
    if isinstance(shape, Arrays):
        return ArrayRules(builder, shape, path).write()
    return ObjectRules(builder, shape, path, builder.syntax).write()
