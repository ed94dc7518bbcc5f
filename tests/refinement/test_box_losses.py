import math

import numpy as np
import pytest
import torch

from data_modules.geometry import iou_3d
from data_modules.proposals import Proposals
from reid_lightning.losses import boxes as losses
from reid_lightning.models import box_coding
from reid_lightning.tasks.refinement import RefinementTask

BOX = torch.tensor([5, 2, 0, 4, 2, 1.5, 0.7], dtype=torch.float64)


def changed(index, amount):
    return BOX + amount * (torch.arange(7) == index).double()


def test_confidence_targets_and_their_loss():
    assert losses.confidence_target(torch.tensor([0.2, 0.25, 0.5, 0.75, 0.9])).tolist() == [0, 0, 0.5, 1, 1]
    found = losses.confidence(torch.tensor(math.log(3)), torch.tensor(0.5))
    assert found.item() == pytest.approx(-(math.log(0.75) + math.log(0.25)) / 2)


@pytest.mark.parametrize("turn_rad", [0, math.pi, -math.pi])
def test_the_same_box_facing_either_way_costs_nothing(turn_rad):
    truth = changed(6, turn_rad)
    for value in (box_coding.encode(truth, BOX), losses.corner(BOX, truth), losses.faces(BOX, truth)):
        assert value.abs().max() < 1e-12


def test_residual_and_corner_losses_on_both_sides_of_their_knees():
    codes = torch.tensor([0.1, -0.5, 0, 0, 0, 0, 0])
    assert losses.residual(codes, torch.zeros(7)).item() == pytest.approx(0.01 * 9 / 2 + 0.5 - 1 / 18)
    assert losses.corner(changed(2, 0.4), BOX).item() == pytest.approx(0.4**2 / 2)
    assert losses.corner(changed(2, 1.5), BOX).item() == pytest.approx(1)


@pytest.mark.parametrize("index", range(7))
def test_the_face_loss_is_the_iou_that_a_small_error_loses(index):
    box = changed(index, 0.002)
    lost = 1 - iou_3d(box[None].numpy(), BOX[None].numpy()).item()
    assert losses.faces(box, BOX).item() == pytest.approx(lost if index < 6 else lost / 2, rel=0.02)


@pytest.mark.parametrize("box_loss", ["release", "faces"])
@pytest.mark.parametrize(("iou", "learns_boxes"), [(0.5, False), (0.6, True)])
def test_only_foreground_proposals_teach_the_box_head(box_loss, iou, learns_boxes):
    torch.manual_seed(0)
    task, yes = RefinementTask(points=8, dim=16, layers=1, box_loss=box_loss), torch.ones(1, dtype=torch.bool)
    boxes, truth = BOX[None].float(), changed(0, 0.5)[None].float()
    batch = Proposals(torch.randn(1, 8, 4), yes, boxes, truth, torch.arange(1), yes, torch.tensor([iou]))
    sum(task.losses(batch).values()).backward()
    assert np.any([part.grad.any() for part in task.network.box.parameters()]) == learns_boxes
    assert task.network.confidence.weight.grad.any()
