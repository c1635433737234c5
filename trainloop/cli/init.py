"""`trainloop init`: copies the shipped recipes and overlays."""

import shutil
from argparse import ArgumentParser, Namespace
from pathlib import Path

from trainloop.errors import UsageError, suggest

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the two folders inside the package. In a checkout they lie beside it.
_HOME = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent


def shipped_files() -> list[Path]:
    """Relative paths."""
    found = [path for name in ("recipes", "configs") for path in (_HOME / name).rglob("*.*")]
    return sorted(path.relative_to(_HOME) for path in found if path.suffix != ".pyc")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", metavar="RECIPE", help="one recipe; by default all")


def run(options: Namespace) -> int:
    paths = shipped_files()
    recipes = [path.stem for path in paths if path.match("recipes/*.yaml")]
    if options.recipe:
        name = Path(options.recipe).stem
        if name not in recipes:
            raise UsageError(f"there is no shipped recipe {name}. {suggest(name, recipes)}")
        # A recipe's files, and the overlays that are only for it, start with its first word.
        others = tuple(other.split("_")[0] for other in recipes if other != name)
        paths = [path for path in paths if not path.parts[1].startswith(others)]
    for path in paths:
        if path.exists() or path.is_symlink():
            print(f"kept     {path}")
            continue
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(_HOME / path, path)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None
        print(f"created  {path}")
    print(f"Next: trainloop recipes/{name if options.recipe else 'pretrain_gpt'}.yaml")
    return 0
