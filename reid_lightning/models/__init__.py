"""Encoders and matching heads: plain modules that run without a Trainer."""

from data_modules.crops import Crops, Inputs
from reid_lightning.models.ct3d import CT3D
from reid_lightning.models.dgcnn import DGCNN
from reid_lightning.models.fast import FastEncoder
from reid_lightning.models.fusion import FusionEncoder, FusionHead
from reid_lightning.models.image import ImageEncoder
from reid_lightning.models.interface import Encoder, Features, Head, State
from reid_lightning.models.network import Network
from reid_lightning.models.point_transformer import PointTransformer
from reid_lightning.models.pointnet import PointNet
from reid_lightning.models.registry import register
from reid_lightning.models.rtmm import RTMM, STNetHead
from reid_lightning.models.vector_heads import CommitteeHead, ConcatHead, MetricHead, SymmetricMLP

__all__ = [
    "CT3D",
    "DGCNN",
    "RTMM",
    "CommitteeHead",
    "ConcatHead",
    "Crops",
    "Encoder",
    "FastEncoder",
    "Features",
    "FusionEncoder",
    "FusionHead",
    "Head",
    "ImageEncoder",
    "Inputs",
    "MetricHead",
    "Network",
    "PointNet",
    "PointTransformer",
    "STNetHead",
    "State",
    "SymmetricMLP",
    "register",
]
