"""Prints docs/api.md, from the signatures and the first lines of the public docstrings."""

import enum
import inspect

import sparse_nnx as snx

HEADER = """# API reference

These are all the public names, as `snx.<name>` after `import sparse_nnx as snx`. `help()` on any of
them has its arguments, results and errors. Modules inside the package are private, except
`snx.linen`.

The one table of an `Embed` without a name is called `"embedding"` in its `EmbeddingTables`. An
`Optimizer` and `stats` know it by its module's path."""
SECTIONS = {
    "NNX and Linen": ("nn",),
    "Pure functions": ("tables", "vocabulary", "autodiff", "in_place"),
    "Inputs": ("inputs", "data"),
    "Specs": ("specs", "storage"),
    "Optimizers": ("optim", "ops"),
    "Checkpoints and deltas": ("checkpoint",),
}


def public():
    names = {name: getattr(snx, name) for name in snx.__all__ if name != "linen"}
    return names | {f"linen.{name}": getattr(snx.linen, name) for name in snx.linen.__all__}


def members(cls):
    """The methods and properties that this package gives a class, and no public base lists."""
    found = {}
    for base in cls.__mro__ if inspect.isclass(cls) else ():
        if not base.__module__.startswith("sparse_nnx") or (
            base is not cls and base in public().values()
        ):
            break
        found = vars(base) | found
    hooks = ("_", "tree_", "setup", "replace")
    return {
        name: getattr(cls, name)
        for name, x in sorted(found.items())
        if (name in ("__call__", "replaces_rows") or not name.startswith(hooks))
        and name not in getattr(cls, "__dataclass_fields__", ())
        and isinstance(x, property | classmethod | staticmethod | type(public))
        # `nnx.tabulate` leaves copies of Flax's own methods in the classes that it has shown.
        and not getattr(x, "__module__", "").startswith("flax")
        and not (
            cls is not snx.OptimizerSpec
            and issubclass(cls, snx.OptimizerSpec)
            and hasattr(snx.OptimizerSpec, name)
        )
    }


def parameters(x):
    """Those that a user passes. A class that only methods make has none."""
    if isinstance(x, property | enum.EnumType) or x in (
        snx.EmbeddingTables,
        snx.OptimizerState,
        snx.SparseGrad,
        snx.Vocabulary,
        snx.linen.TrainState,
    ):
        return None
    is_plain = inspect.isclass(x) and not issubclass(x, snx.OptimizerSpec)
    own = inspect.signature(x.__init__ if is_plain else x).parameters.values()
    inherited = ("parent", "name") if x is snx.linen.Embed else ()
    return [p for p in own if p.name not in ("self", *inherited) and not p.name.startswith("_")]


def signature(name, x):
    if (own := parameters(x)) is None:
        return name

    def shown(p):
        is_simple = isinstance(p.default, int | float | str | None) or p.default is p.empty
        return p.replace(annotation=p.empty, default=p.default if is_simple else ...)

    return name + str(inspect.Signature(map(shown, own))).replace("Ellipsis", "...")


def summary(x):
    return inspect.getdoc(x).split("\n\n")[0].replace("\n", " ").replace("|", "\\|")


def text():
    parts = [HEADER]
    for title, packages in SECTIONS.items():
        parts.append(f"## {title}")
        for name, x in public().items():
            if x.__module__.split(".")[1] in packages:
                parts += [f"### `{name}`", f"`{signature(name, x)}`: {summary(x)}"]
                rows = [
                    f"| `{signature(*each)}` | {summary(each[1])} |" for each in members(x).items()
                ]
                parts += ["\n".join(["| Member | |", "|---|---|", *rows])] if rows else []
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(text(), end="")
