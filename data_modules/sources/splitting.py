"""Which scenes go to which split."""

from collections.abc import Collection, Iterable, Mapping

from data_modules.errors import unknown_name

_VAL_EVERY = 5


def listing(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, for a message."""
    texts = list(map(str, names))
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit} more" if len(texts) > limit else "")


def split_scenes(
    names: Iterable[str], val_scenes: str | None, usual: Mapping[str, Collection[str]] | None = None
) -> dict[str, list[str]]:
    """Scene names by split, with no empty split.

    Args:
        names: The scenes at hand.
        val_scenes: The user's choice for `val`, separated by commas. The rest are `train`.
        usual: The data set's own splits, if they apply. Otherwise every fifth scene is `val`, counted back
            from the last by name. A lone scene is `train`.
    """
    names = sorted(names)
    if val_scenes is not None:
        val = [name.strip() for name in val_scenes.split(",") if name.strip()]
        if unknown := [name for name in val if name not in names]:
            raise unknown_name("scene", unknown[0], names)
    else:
        val = names[::-_VAL_EVERY] if len(names) > 1 else []
    if val_scenes is not None or usual is None:
        usual = {"train": set(names) - set(val), "val": val}
    splits = {split: [name for name in names if name in members] for split, members in usual.items()}
    return {split: members for split, members in splits.items() if members}
