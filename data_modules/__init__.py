"""Sources, extraction, the observation table, pair sampling and DataModules."""

from data_modules.lazy import lazy_exports

__getattr__, __all__ = lazy_exports(
    __name__,
    Augmentation="augmentation",
    InputError="errors",
    NuScenesDataModule="download_modules",
    ReIDDataModule="reid_module",
    RefinementDataModule="refinement_module",
    WaymoDataModule="download_modules",
    open_table="store",
    write_table="table",
)
