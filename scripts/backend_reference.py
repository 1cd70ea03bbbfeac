"""Turns the public modules of `launcher.backend` into Markdown, from their docstrings and field comments."""

import ast
import importlib
import inspect
import re
import textwrap

from launcher.backend import require

PUBLIC_MODULES = ("launcher.backend", "launcher.backend.api", "launcher.backend.api.constraints")
# These come first, in the order in which an author meets them. The other classes follow by name.
FIRST_CLASSES = ("Backend", "Job", "Support", "Setup", "Site", "Launch", "Api")
# Classes from lower layers get a section only if they are listed here.
BORROWED_CLASSES = ("Workspace",)


def table(*rows):
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def backend_reference():
    blocks = []
    seen = set()
    for name in PUBLIC_MODULES:
        module = importlib.import_module(name)
        exported = {key: getattr(module, key) for key in getattr(module, "__all__", ()) if key not in seen}
        seen.update(exported)
        if exported:
            blocks += [f"## `{name}`", *module_reference(exported, type_aliases(module))]
    return "\n\n".join(blocks)


def module_reference(exported, aliases):
    classes = sorted((name for name, value in exported.items() if has_section(value)), key=class_order)
    functions = [name for name, value in exported.items() if inspect.isfunction(value)]
    others = [name for name in exported if name not in (*classes, *functions, *aliases, "require")]
    for name in classes:
        yield class_reference(exported[name])
    if "require" in exported:
        yield "### Checks"
        yield inspect.getdoc(require)
        yield function_table(public_functions(require), prefix="require.")
    if functions:
        yield "### Functions"
        yield function_table(exported[name] for name in functions)
    if aliases:
        yield "### Types"
        yield "\n".join(["```python", *aliases.values(), "```"])
    if others:
        yield textwrap.fill(f"Also exported: {', '.join(map(code, others))}.", 120)


def type_aliases(module):
    """The source of each alias, such as `Json = ...`, that the module imports from the backend package."""
    aliases = {}
    for statement in ast.parse(inspect.getsource(module)).body:
        if not isinstance(statement, ast.ImportFrom) or not statement.module.startswith("launcher.backend."):
            continue
        source = inspect.getsource(importlib.import_module(statement.module))
        for imported in statement.names:
            line = re.search(rf"^{imported.name} = .*", source, re.M)
            if line and not imported.name.isupper():
                aliases[imported.name] = line[0]
    return aliases


def has_section(value):
    if not inspect.isclass(value):
        return False
    return value.__module__.startswith("launcher.backend.") or value.__name__ in BORROWED_CLASSES


def class_order(name):
    if name in FIRST_CLASSES:
        return FIRST_CLASSES.index(name), name
    return len(FIRST_CLASSES), name


def is_public(name):
    return name in ("__init__", "__call__") or not name.startswith("_")


def public_functions(module):
    for name, function in inspect.getmembers(module, inspect.isfunction):
        if function.__module__ == module.__name__ and is_public(name):
            yield function


def function_table(functions, prefix=""):
    return table(("Function", "Does"), *(function_row(definition(each), prefix) for each in functions))


def class_reference(value):
    """A heading, the docstring, a table of the members that have a description, and a list of the rest."""
    node = definition(value)
    lines = inspect.getsource(value).splitlines()
    rows = []
    for member in node.body:
        if isinstance(member, ast.AnnAssign) and is_public(member.target.id):
            rows.append(field_row(member, lines))
        elif isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef) and is_public(member.name):
            rows.append(function_row(member))
    described = [row for row in rows if row[1]]
    plain = [signature.replace("\\|", "|") for signature, description in rows if not description]
    blocks = [f"### {node.name}", textwrap.fill(summary(node), 120)]
    if described:
        blocks.append(table(("Member", "Means"), *described))
    if plain:
        blocks.append(f"{'Other members' if described else 'Members'}: {', '.join(plain)}.")
    return "\n\n".join(filter(None, blocks))


def field_row(node, lines):
    """A field is described by the comment at the end of its line, or else by the comment lines above it."""
    kind = re.sub(r"^ClassVar\[(.*)\]$", r"\1", ast.unparse(node.annotation))
    signature = f"{node.target.id}: {kind}"
    if isinstance(node.value, ast.Constant):
        signature += f" = {ast.unparse(node.value)}"
    comment = lines[node.end_lineno - 1].partition("  # ")[2]
    if not comment:
        for line in reversed(lines[: node.lineno - 1]):
            if not line.lstrip().startswith("#"):
                break
            comment = f"{line.strip().removeprefix('# ')} {comment}".strip()
    return code(signature), comment.replace("|", "\\|")


def function_row(node, prefix=""):
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    parameters = re.sub(r"^(self|cls)(, )?", "", ast.unparse(node.args))
    returns = ast.unparse(node.returns).strip("'")
    if any(ast.unparse(decorator).endswith("property") for decorator in node.decorator_list):
        signature = f"{node.name}: {returns}"
    elif returns == "None":
        signature = f"{prefix}{node.name}({parameters})"
    else:
        signature = f"{prefix}{node.name}({parameters}) -> {returns}"
    if isinstance(node, ast.AsyncFunctionDef):
        signature = f"async {signature}"
    return code(signature), summary(node).replace("|", "\\|")


def definition(value):
    return ast.parse(inspect.getsource(value)).body[0]


def summary(node):
    return " ".join((ast.get_docstring(node) or "").split())


def code(text):
    return "`" + text.replace("|", "\\|") + "`"
