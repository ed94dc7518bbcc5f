"""Online 3D tracking by motion and appearance, and the classical methods that support it."""

from data_modules.lazy import lazy_exports

__getattr__, __all__ = lazy_exports(
    __name__,
    CameraBridge="bridging",
    DCF="kcf",
    KCF="kcf",
    KCFBatch="kcf",
    KCFSettings="kcf_settings",
    MOSSE="kcf",
    Matches="rigid",
    RigidMotion="rigid",
    Shape="alignment_shape",
    ShapeMemory="alignment_memory",
    Tracker="tracker",
    TrackerSettings="settings",
    align_track="alignment_shape",
    align_views="alignment",
    bootstrap="heiv_bootstrap",
    find_inliers="rigid_outliers",
    fit_heiv="heiv",
    fit_quaternion="rigid",
    fit_svd="rigid",
    lidar_covariances="rigid_noise",
    stereo_covariances="rigid_noise",
    kcf_baseline="kcf_reid",
    kcf_similarity="kcf_reid",
)
