"""Lightning's CLI on jsonargparse 5. Lightning's own still calls it by names that version 5 removed."""

from typing import Any

from lightning.pytorch import cli


class ArgumentParser(cli.LightningArgumentParser):
    def instantiate_classes(self, *args: Any, **kwargs: Any) -> Any:
        return self.instantiate(*args, **kwargs)

    def save(self, *args: Any, skip_none: bool = False, **kwargs: Any) -> None:
        kwargs.setdefault("skip_unset", skip_none)
        super().save(*args, **kwargs)


class LightningCLI(cli.LightningCLI):
    """Takes the same arguments. Our tasks and DataModules save their hyperparameters without its help."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        defaults: dict[str, Any] = {"parser_class": ArgumentParser, "load_from_checkpoint_support": False}
        super().__init__(*args, **defaults | kwargs)

    def _parse_ckpt_path(self) -> None:
        """The config alone describes the model: stored hyperparameters are not in the parser's format."""
