"""`nbpkg init`."""

from pathlib import Path

from nbpkg.runtime.files import PathLike, as_path, check_output, replacing

_PACKAGE = Path(__file__).parents[1]


def lay_down(folder: PathLike, overwrite: bool = False) -> list[Path]:
    """Copies the notebooks and their data into `folder`. If one of them is refused, nothing is copied."""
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
    for target in contents:  # an edited notebook is the user's own
        check_output(target, lambda file: file.read_bytes() == contents[file], overwrite=overwrite)
    for target, content in contents.items():
        with replacing(target) as draft:
            draft.write_bytes(content)
    return list(contents)
