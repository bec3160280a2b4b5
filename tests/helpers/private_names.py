"""Finds uses of a private name outside the file that defines it."""

import ast

MAY_KNOW_PADDLE = ("paddle_compat", "hooks")
OF_A_NAMED_TUPLE = ("_asdict", "_fields", "_replace")


def is_private(name):
    return name.startswith("_") and not name.endswith("_")


def foreign_private_names(source):
    """(line, name) of each use. `self._name` counts too, if only a base elsewhere defines it."""
    nodes = list(ast.walk(ast.parse(source)))
    defined = {node.name for node in nodes if isinstance(node, (ast.FunctionDef, ast.ClassDef))}
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    defined |= {node.id for node in stored if isinstance(node, ast.Name)}
    defined |= {
        node.attr
        for node in stored
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self"
    }
    return sorted(
        (node.lineno, name)
        for node in nodes
        for name in _names_used_by(node)
        if is_private(name) and name not in defined
    )


def _names_used_by(node):
    if isinstance(node, ast.Attribute):
        # Despite their names.
        is_public = ast.unparse(node) == "os._exit" or node.attr in OF_A_NAMED_TUPLE
        return [] if is_public else [node.attr]
    if isinstance(node, ast.ImportFrom):
        return [*(node.module or "").split("."), *(alias.name for alias in node.names)]
    if isinstance(node, ast.Import):
        return [part for alias in node.names for part in alias.name.split(".")]
    if isinstance(node, ast.Call):  # As in getattr(owner, "_name"), or in a hook on it.
        texts = [one.value for one in node.args[1:2] if isinstance(one, ast.Constant)]
        return [text for text in texts if isinstance(text, str) and text.isidentifier()]
    return []
