"""An Einsum names each of its axes with a small letter.

    before:  Einsum<"...si,...iD->...sD">(a [B, S, I], b [B, I, D])
    after:   Einsum<"bsi,bia->bsa">(a, b)

TensorRT takes no capital letters, and TensorRT-RTX fails to build a product with an ellipsis.
"""

import string

import onnx_ir as ir

from tensoracle.convert.onnx.graph.matching import all_nodes_of, operands, rank

_ELLIPSIS = "..."


def _spelled_out(node: ir.Node) -> str | None:
    """None if a rank is unknown, or the letters do not suffice."""
    equation = node.attributes.get_string("equation", "").replace(" ", "")
    given, arrow, result = equation.partition("->")
    if not arrow:
        once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
        result = _ELLIPSIS * (_ELLIPSIS in given) + "".join(once)
    terms, counts = given.split(","), []
    for term, value in zip(terms, operands(node), strict=True):
        if (count := rank(value)) is None and _ELLIPSIS in term:
            return None
        counts.append((count or 0) - len(term) + len(_ELLIPSIS) if _ELLIPSIS in term else 0)
    capitals = sorted(set(equation) & set(string.ascii_uppercase))
    free = [letter for letter in string.ascii_lowercase if letter not in equation]
    if len(free) < len(capitals) + max(counts):
        return None
    leading = "".join(free[len(capitals) :][: max(counts)])
    spelled = ",".join(
        term.replace(_ELLIPSIS, leading[len(leading) - count :])
        for term, count in zip(terms, counts, strict=True)
    )
    small = str.maketrans(dict(zip(capitals, free, strict=False)))
    return f"{spelled}->{result.replace(_ELLIPSIS, leading)}".translate(small)


def spell_out_einsums(model: ir.Model) -> bool:
    changed = False
    for node in all_nodes_of(model, "Einsum"):
        equation = node.attributes.get_string("equation", "")
        if (_ELLIPSIS in equation or equation != equation.lower()) and (spelled := _spelled_out(node)):
            node.attributes["equation"], changed = ir.AttrString("equation", spelled), True
    return changed
