"""Non-maximum suppression, with results of a fixed size."""

import math

import torch
from torch import Tensor

from abele import ops
from abele.errors import AbeleError

_NO_CLASS = torch.iinfo(torch.int32).max


def suppress(
    scores: Tensor,
    boxes: Tensor,
    *,
    threshold: float = 0.5,
    scoreThreshold: float = -math.inf,
    numDetections: int = 100,
    sigma: float = 0.0,
    useGather: int = 0,
) -> list[Tensor]:
    """From scores [images, boxes, classes] and corners [images, boxes, 4], each image's best detections, best first.

    A detection removes the boxes of its class that overlap it by more than `threshold`; given a `sigma`, it fades
    their scores instead. The results are box numbers, scores, boxes, classes and each image's count.
    """
    if scores.dim() != 3 or boxes.shape != (*scores.shape[:2], 4) or not scores.numel() or numDetections < 1:
        raise AbeleError(
            "Nms takes scores of shape [images, boxes, classes], boxes of shape [images, boxes, 4] and a positive "
            f"numDetections, not {list(scores.shape)}, {list(boxes.shape)} and {numDetections}."
        )
    images, count, classes = scores.shape
    corners = boxes.detach().float()
    box_numbers, class_numbers = (torch.arange(size, device=scores.device) for size in (count, classes))

    def pick(_: Tensor, carried: list[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        (left,) = carried
        score, place = left.reshape(images, -1).max(1)
        box, kind, found = place // classes, place % classes, score > scoreThreshold
        overlap = _overlap(corners, corners.gather(1, box.view(-1, 1, 1).expand(-1, 1, 4)))[..., None]
        rivals = (class_numbers == kind.view(-1, 1, 1)) & (left > scoreThreshold)
        if sigma:
            left = torch.where(rivals, left * torch.exp(-overlap.square() / sigma), left)
        gone = (box_numbers == box[:, None])[..., None] | ((overlap > threshold) & (not sigma))
        return found.any(), [left.masked_fill(rivals & gone, -math.inf)], [found, box, score, kind]

    start = scores.detach().float()
    _, items = ops.loop(pick, [start.masked_fill(start.isnan(), -math.inf)], numDetections)
    found, box, score, kind = (item.T for item in items)
    chosen = boxes.detach().gather(1, box[..., None].expand(-1, -1, 4))
    results = [
        torch.where(found, box, -1).int(),
        torch.where(found, score, 0).to(scores.dtype),
        torch.where(found[..., None], chosen, 0),
        torch.where(found, kind, _NO_CLASS).int(),
        found.sum(1).int(),
    ]
    return [result.contiguous() for result in results]


def _overlap(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union, which is zero for two boxes without area."""
    common = _area(torch.maximum(a[..., :2], b[..., :2]), torch.minimum(a[..., 2:], b[..., 2:]))
    union = _area(a[..., :2], a[..., 2:]) + _area(b[..., :2], b[..., 2:]) - common
    return torch.where(common > 0, common / union, 0)


def _area(low: Tensor, high: Tensor) -> Tensor:
    width, height = (high - low).clamp(min=0).unbind(-1)
    return width * height
