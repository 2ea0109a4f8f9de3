"""GBNF as Lark, by llguidance's translator and at a linear cost."""

from collections import defaultdict
from itertools import count

from llguidance.gbnf_to_lark import ASTNode, GrammarParser, RepetitionNode, RuleNode, RuleRefNode, SequenceNode, resolve


def gbnf_as_lark(source: str) -> str:
    """`resolve` goes through the rules until it finds no more terminals: in this order, twice."""
    rules = _used_first(_named_apart(GrammarParser().parse(source)))
    resolve(rules)
    for node in (node for rule in rules.values() for node in _nodes(rule)):
        if isinstance(node, RepetitionNode) and isinstance(node.node, RepetitionNode):
            node.node = SequenceNode([node.node])  # or it is written without parentheses, which Lark refuses
    return "\n".join(["%llguidance {}", *map(str, rules.values()), ""])


def _named_apart(rules: dict[str, RuleNode]) -> dict[str, RuleNode]:
    """`resolve` calls the root `start` and respells the other names, and refuses those that then clash."""
    taken = {"root", "start"}
    references = [node for rule in rules.values() for node in _nodes(rule) if isinstance(node, RuleRefNode)]
    written = set(map(_letters, [*rules, *(node.name for node in references)]))
    spare = (f"rule{number}" for number in count() if f"rule{number}" not in written)
    for name, rule in rules.items():
        if name != "root" and _letters(name) in taken:
            rule.name = next(spare)
        taken.add(_letters(name))
    for node in references:
        if node.name in rules:
            node.name = rules[node.name].name
    return {rule.name: rule for rule in rules.values()}


def _letters(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def _used_first(rules: dict[str, RuleNode]) -> dict[str, RuleNode]:
    """Each rule after those that it names. Recursive ones, which are no terminals, come last."""
    awaited = {name: _references(rule) for name, rule in rules.items()}
    users = defaultdict(list)
    for name, references in awaited.items():
        for each in references:
            users[each].append(name)
    order = [name for name, references in awaited.items() if not references]
    for name in order:  # it grows
        for user in users[name]:
            awaited[user].remove(name)
            if not awaited[user]:
                order.append(user)
    return {name: rules[name] for name in order} | rules


def _references(rule: RuleNode) -> set[str]:
    return {node.name for node in _nodes(rule) if isinstance(node, RuleRefNode)}


def _nodes(rule: RuleNode) -> list[ASTNode]:
    nodes: list[ASTNode] = [rule]
    for node in nodes:  # it grows
        nodes += node.children()
    return nodes
