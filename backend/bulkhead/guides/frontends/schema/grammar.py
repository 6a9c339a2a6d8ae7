"""From a JSON Schema to the grammar of the answers that satisfy it."""

from dataclasses import replace
from functools import partial

from bulkhead.guides.frontends.schema.builder import Builder, JsonSyntax, Layout
from bulkhead.guides.frontends.schema.document import Subschema, read_schema, shown
from bulkhead.guides.frontends.schema.evaluator import Evaluator
from bulkhead.guides.frontends.schema.shapes import Arrays, Objects, Values, values_of
from bulkhead.guides.frontends.schema.syntaxes import GemmaSyntax, Keywords, PythonSyntax, Tagged
from bulkhead.guides.frontends.schema.values import write_arguments, write_values
from bulkhead.guides.ir.expressions import Chars, Expr, Grammar, Lexeme, Rule, Text, ranges_of, repeat, seq
from bulkhead.guides.ir.pruning import pruned, unfinishable
from bulkhead.guides.tokens import Marking
from bulkhead_render.errors import GuideError
from bulkhead_render.parsing.notations import JSON, Notation, Tags

_INDEX = Lexeme(repeat(Chars(ranges_of("0123456789")), 1, 6))


def schema_grammar(
    schema: object, layout: Layout, prefix: str = "r", notation: Notation = JSON, marking: Marking = str
) -> tuple[Grammar, list[str]]:
    """The grammar, and the keywords that it does not fully enforce."""
    root, evaluator = values_of(read_schema(schema)), Evaluator()
    syntax, outermost = _syntaxes(layout, notation, marking)
    # A schema that only undeclared properties can satisfy, as by `minProperties`, asks for them.
    for attempt in dict.fromkeys([layout, replace(layout, closed=False)]):
        builder = Builder(evaluator, attempt, syntax, write_values, prefix)
        start: Expr
        if outermost:
            start = builder.rule(outermost, partial(write_arguments, builder, root, outermost))
        else:
            start = builder.value(root)
        builder.finish()
        dead = unfinishable(builder.bodies)
        if not (isinstance(start, Rule) and start.name in dead):
            if notation.after_index:
                start = seq(_INDEX, Text(marking(notation.after_index)), start)
            return pruned(Grammar(start, builder.bodies, builder.origins), dead), list(evaluator.skipped)
    raise GuideError(f"no value satisfies the schema: {_contradiction(builder, root, dead)}")


def _syntaxes(layout: Layout, notation: Notation, marking: Marking) -> tuple[JsonSyntax, JsonSyntax | None]:
    """That of values, and that of the outermost object if it differs."""
    if isinstance(tags := notation.syntax, Tags):
        return PythonSyntax() if tags.python_literals else JsonSyntax(), Tagged(tags, marking)
    if notation.syntax == "python":
        return PythonSyntax(), Keywords()
    return GemmaSyntax(marking) if notation.syntax == "gemma" else JsonSyntax(layout.one_line), None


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
            culprits = (f"{_summary(schema)} at {schema.path}" for schema in values.schemas[:3])
            return f"{' and '.join(culprits)} fits nothing"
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
