"""Every number that shapes the tracker. One set serves all rates, with or without appearance."""

import math
from dataclasses import dataclass, fields

from data_modules.errors import InputError


@dataclass(frozen=True)
class TrackerSettings:
    """Noises are standard deviations; those of a rate of change are what builds up in one second.

    Evidence and costs are natural logarithms of odds. A box counts as a walker up to 1 m of length, as a
    vehicle from 2.5 m, and as a blend in between, so class names play no part.
    """

    max_gap_s: float = 10.0  # a track unseen for longer is deleted

    # The detector.
    position_noise_m: float = 0.051
    position_noise_per_m: float = 0.04  # of the box's length along it, and of its width across
    walker_yaw_noise_rad: float = 0.24
    vehicle_yaw_noise_rad: float = 0.16
    walker_footprint_noise: float = 0.35  # of the logarithm of length and width
    vehicle_footprint_noise: float = 0.054
    height_noise: float = 0.043
    elevation_noise_m: float = 0.066
    low_score_noise: float = 0.32  # position and yaw noise grow by this share as the score falls to 0
    tails: float = 7.5  # Student's degrees of freedom: fewer forgive outliers more

    # The objects, which stand still, drive along their heading, or move freely.
    still_share: float = 0.15
    free_share: float = 0.012
    mode_changes_hz: float = 0.0047
    walker_speed_mps: float = 0.57
    vehicle_speed_mps: float = 5.5
    forward_bias: float = 1.5  # a driving object's expected speed, as a multiple of the above
    free_speed: float = 1.2  # along the heading, likewise
    heading_doubt: float = 0.49  # how far a new object's course may differ from its yaw, in yaw noises
    lane_weight: float = 0.95  # of each track in a new object's lane, against these shares and speeds
    walker_acceleration_mps2: float = 0.18
    vehicle_acceleration_mps2: float = 1.2
    free_acceleration: float = 0.67  # as a multiple of the above
    walker_turn_rad: float = 0.15
    vehicle_turn_rad: float = 0.15
    drift_m: float = 0.019
    climb_m: float = 0.23

    # The sensor, where there are no poses.
    ego_speed_mps: float = 11.0  # both the expected speed along +x and its spread
    ego_acceleration_mps2: float = 1.7
    ego_slip_mps: float = 0.082
    ego_turn_rad_s: float = 0.14

    # The assignment.
    match_bonus: float = 7.9  # how much less likely a new object is than one per square metre and radian
    walker_bonus: float = 0.58  # on top of that
    miss_cost: float = 2.5
    gap_cost: float = 0.87  # times log(1 + seconds unseen)
    newcomer_cost: float = 0.64  # over the number of a track's detections
    flip_cost: float = 0.97
    score_weight: float = 1.7
    size_weight: float = 0.31

    # Appearance.
    views: int = 6
    view_spacing_s: float = 0.47
    view_fading_s: float = 2.1  # a view this much older than the newest counts half
    view_doubt: float = 0.18  # as if this many views had no opinion, so that several count more than one
    appearance_weight: float = 1.0
    appearance_offset: float = 0.11  # neighbours look more alike than the strangers that a model trains on
    appearance_limit: float = 4.0  # so it decides only what motion leaves this close

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            may_be_zero = field.name.endswith(("_cost", "_weight", "_bias", "_offset"))
            if not (math.isfinite(value) and (value > 0 or (may_be_zero and value == 0))):
                raise InputError(f"{field.name} is {value}. Give a finite number above 0.")
        if self.still_share + self.free_share >= 1:
            raise InputError("still_share and free_share leave no share for driving. Lower one.")
