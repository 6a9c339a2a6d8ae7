"""From a JSON Schema to the grammar of the answers that satisfy it."""

from dataclasses import replace
from functools import partial

from bulkhead.guides.frontends.schema.arrays import ArrayRules
from bulkhead.guides.frontends.schema.builder import Builder, Layout
from bulkhead.guides.frontends.schema.document import Subschema, read_schema, shown
from bulkhead.guides.frontends.schema.evaluator import Evaluator
from bulkhead.guides.frontends.schema.objects import ObjectRules
from bulkhead.guides.frontends.schema.shapes import Arrays, Constants, Numbers, Objects, Strings, Values, values_of
from bulkhead.guides.ir.expressions import Expr, Grammar, Rule, alt
from bulkhead.guides.ir.pruning import pruned, unfinishable
from bulkhead_render.errors import GuideError


def schema_grammar(schema: object, layout: Layout, prefix: str = "r") -> tuple[Grammar, list[str]]:
    """The grammar, and the keywords that it does not fully enforce."""
    root, evaluator = values_of(read_schema(schema)), Evaluator()
    # A schema that only undeclared properties can satisfy, as by `minProperties`, asks for them.
    for attempt in dict.fromkeys([layout, replace(layout, closed=False)]):
        builder = Builder(evaluator, attempt, _write_values, prefix)
        start = builder.value(root)
        builder.finish()
        dead = unfinishable(builder.bodies)
        if not (isinstance(start, Rule) and start.name in dead):
            return pruned(Grammar(start, builder.bodies, builder.origins), dead), list(evaluator.skipped)
    raise GuideError(f"no value satisfies the schema: {_contradiction(builder, root, dead)}")


def _write_values(builder: Builder, values: Values) -> Expr:
    shapes, path = builder.evaluator.shapes(values), values.path
    options = [builder.constants([shape for shape in shapes if isinstance(shape, Constants)])]
    # Among several objects, the first key would otherwise choose the branch, whatever the model meant to say next.
    any_order = builder.layout.any_order or sum(isinstance(shape, Objects) for shape in shapes) > 1
    for shape in shapes:
        if isinstance(shape, Strings):
            options.append(builder.string(shape, f"pattern, format, length or x-quote at {path}"))
        elif isinstance(shape, Numbers):
            options.append(builder.number(shape, path))
        elif not isinstance(shape, Constants):
            options.append(builder.rule((shape, any_order), partial(_write_container, builder, shape, path, any_order)))
    return alt(*options)


def _write_container(builder: Builder, shape: Arrays | Objects, path: str, any_order: bool) -> Expr:
    if isinstance(shape, Arrays):
        return ArrayRules(builder, shape, path).write()
    return ObjectRules(builder, shape, path).write(any_order)


def _contradiction(builder: Builder, values: Values, dead: set[str]) -> str:
    """Follow what is required down to the place where nothing fits."""
    trail = [values]
    while True:
        needed: list[Values] = []
        for shape in builder.evaluator.shapes(values):
            if isinstance(shape, Objects):
                needed += map(shape.value, shape.present)
            elif isinstance(shape, Arrays):
                needed += map(shape.item, range(min(shape.low, len(shape.prefix) + 1)))
        failing = [child for child in needed if child in builder.named and builder.named[child].name in dead]
        if not failing:
            return (
                " and ".join(f"{_summary(schema)} at {schema.path}" for schema in values.schemas[:3]) + " fits nothing"
            )
        if (values := failing[0]) in trail:
            return f'the "$ref" at {values.path} requires itself without end'
        trail.append(values)


def _summary(schema: Subschema) -> str:
    if schema.keywords == {"enum": []}:
        return 'false, or an empty "enum",'

    def plain(value: object) -> object:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(plain, value))
        return value.path if isinstance(value, Subschema) else value

    return "{" + ", ".join(f'"{keyword}": {shown(plain(value))}' for keyword, value in schema.keywords.items()) + "}"
