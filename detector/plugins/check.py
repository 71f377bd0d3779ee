"""What can be found wrong with a user's detector by reading its file, without executing any of it."""

import ast
import symtable
from collections.abc import Iterable
from pathlib import Path

from notation import InputError, suggest


def check_plugin(use: str, options: Iterable[str]) -> None:
    """Whatever only running the file could settle is given the benefit of the doubt."""
    file, _, name = use.rpartition(":")
    source = Path(file).read_bytes()
    try:
        compile(source, file, "exec")
    except (SyntaxError, ValueError) as error:
        line, problem = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
        raise InputError(f"{file}:{line}: {type(error).__name__}: {problem}; this is not valid Python") from None
    tree = ast.parse(source, file)
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    symbols = symtable.symtable(ast.unparse(tree), file, "exec").get_symbols()
    bound = {s.get_name() for s in symbols if s.is_assigned() or s.is_imported() or s.is_declared_global()}
    imports_all = any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(tree))
    if name not in bound and not imports_all:
        raise no_class(file, name, [node.name for node in classes])
    if not (lineage := _lineage(name, classes)):
        return
    if not any(_mentions(node, "score") for kind in [*lineage, *_outside_classes(tree)] for node in ast.walk(kind)):
        raise no_score(file, name)
    constructors = [n for kind in lineage for n in kind.body if isinstance(n, ast.FunctionDef) and n.name == "__init__"]
    if constructors and not constructors[0].args.kwarg and not constructors[0].decorator_list:
        signature, where = constructors[0].args, f"{file}:{constructors[0].lineno}"
        known = [parameter.arg for parameter in [*signature.posonlyargs, *signature.args, *signature.kwonlyargs][1:]]
        if unknown := [option for option in options if option not in known]:
            advice = suggest(unknown[0], known) if known else "remove it"
            raise InputError(f'{where}: {name} takes no option "{unknown[0]}"; {advice}')


def no_class(file: str, name: str, classes: Iterable[str]) -> InputError:
    return InputError(f'{file}: no class "{name}"; {suggest(name, classes)}')


def no_score(file: str, name: str) -> InputError:
    return InputError(f"{file}: {name} needs a method score(self, window, peers)")


def _lineage(name: str, classes: list[ast.ClassDef]) -> list[ast.ClassDef]:
    """The class and its ancestors; nothing unless all are plain classes of this file, with one parent at most."""
    places = [place for place, kind in enumerate(classes) if kind.name == name]
    if not places:
        return []
    kind = classes[places[-1]]
    if kind.decorator_list or kind.keywords or len(kind.bases) > 1:
        return []
    if not kind.bases:
        return [kind]
    ancestors = _lineage(ast.unparse(kind.bases[0]), classes[: places[-1]])
    return [kind, *ancestors] if ancestors else []


def _outside_classes(tree: ast.Module) -> list[ast.stmt]:
    return [node for node in tree.body if not isinstance(node, ast.ClassDef | ast.FunctionDef)]


def _mentions(node: ast.AST, word: str) -> bool:
    return word in (getattr(node, field, None) for field in ("name", "id", "attr"))
