"""`nbpkg init`."""

from pathlib import Path

from nbpkg.errors import Error
from nbpkg.runtime.files import PathLike, as_path, replacing

_PACKAGE = Path(__file__).parents[1]


def lay_down(folder: PathLike) -> list[Path]:
    """Copies the notebooks and their data into `folder`. If that would change a file, nothing is copied."""
    home = _PACKAGE / "starter"
    if not home.is_dir():  # this is a checkout, and not a wheel
        home = _PACKAGE.parent
    sources = [
        file
        for part in ("notebooks", "data")
        for file in sorted((home / part).glob("[!.]*"))
        if file.is_file()
    ]
    contents = {as_path(folder) / file.relative_to(home): file.read_bytes() for file in sources}
    for target, content in contents.items():
        if target.exists() and not (target.is_file() and target.read_bytes() == content):
            raise Error(f"{target} exists, and differs from ours. Move it away, or name another folder.")
    for target, content in contents.items():
        with replacing(target) as draft:
            draft.write_bytes(content)
    return list(contents)
