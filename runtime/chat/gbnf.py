"""GBNF as Lark, by llguidance's translator and at a linear cost."""

from collections import defaultdict

from llguidance.gbnf_to_lark import ASTNode, GrammarParser, RepetitionNode, RuleNode, RuleRefNode, SequenceNode, resolve


def gbnf_as_lark(source: str) -> str:
    """`resolve` goes through the rules until it finds no more terminals: in this order, twice."""
    rules = _used_first(GrammarParser().parse(source))
    resolve(rules)
    for node in (node for rule in rules.values() for node in _nodes(rule)):
        if isinstance(node, RepetitionNode) and isinstance(node.node, RepetitionNode):
            node.node = SequenceNode([node.node])  # or it is written without parentheses, which Lark refuses
    return "\n".join(["%llguidance {}", *map(str, rules.values()), ""])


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
