"""Prefix beam search over the output of a model that was trained with the CTC loss."""

import numpy as np
import torch

from abele.errors import AbeleError
from abele.ir import TensorSpec, primitive


def ctc_beam_search(
    log_probs: torch.Tensor, lengths: torch.Tensor, blank: int = 0, beam_width: int = 100, top_paths: int = 1
) -> list[torch.Tensor]:
    """The log-probabilities, lengths and labels of each sequence's likeliest labellings, best first.

    `log_probs` is [time, batch, classes]. Labels past a path's length are 0.
    """
    if log_probs.dim() != 3 or lengths.shape != log_probs.shape[1:2]:
        which = "first" if log_probs.dim() != 3 else "second"
        raise AbeleError(
            f"Incorrect shape for {which} input to CTC beam search decoder. It takes [time, batch, classes] and "
            f"[batch], not {list(log_probs.shape)} and {list(lengths.shape)}."
        )
    if not log_probs.is_floating_point():
        raise AbeleError(f"The log-probabilities must be comprised of floating point data, not {log_probs.dtype}.")
    if not 0 <= blank < log_probs.shape[2]:
        raise AbeleError(f"The blank class is {blank}, but there are only {log_probs.shape[2]} classes.")
    if not 1 <= top_paths <= beam_width:
        raise AbeleError(f"top_paths is {top_paths}; it must be between 1 and beam_width ({beam_width}).")
    return list(ctc_decode(log_probs.detach(), lengths, blank, beam_width, top_paths))


def _specs(log_probs: torch.Tensor, lengths: torch.Tensor, blank: int, width: int, top: int) -> list[TensorSpec]:
    time, batch, _ = log_probs.shape
    return [
        TensorSpec((batch, top), log_probs.dtype),
        TensorSpec((batch, top), torch.int32),
        TensorSpec((batch, top, time), torch.int32),
    ]


@primitive(_specs)
def ctc_decode(log_probs: torch.Tensor, lengths: torch.Tensor, blank: int, width: int, top: int) -> list[torch.Tensor]:
    scores, sizes, labels = (torch.zeros(s.shape, dtype=s.dtype) for s in _specs(log_probs, lengths, blank, width, top))
    scores.fill_(-torch.inf)
    frames = log_probs.cpu().double().numpy()
    for row, length in enumerate(lengths.tolist()):
        if not 0 <= length <= len(frames):
            raise AbeleError(f"Sequence {row} has length {length}, but the CTC decoder got {len(frames)} time steps.")
        for rank, (score, path) in enumerate(_search(frames[: int(length), row], blank, width)[:top]):
            scores[row, rank], sizes[row, rank] = score, len(path)
            labels[row, rank, : len(path)] = torch.tensor(path)
    return [result.to(log_probs.device) for result in (scores, sizes, labels)]


def _search(frames: np.ndarray, blank: int, width: int) -> list[tuple[float, list[int]]]:
    """Each prefix is a node of a tree, so that extending one does not copy it. Node 0 is the empty prefix."""
    edges = [(-1, blank)]
    nodes: dict[tuple[int, int], int] = {}
    beam = [0]
    # The log-probability of each prefix in the beam, split by what the latest frame held.
    after_blank, after_label = np.zeros(1), np.full(1, -np.inf)
    for frame in frames:
        last = np.array([edges[node][1] for node in beam])
        total = np.logaddexp(after_blank, after_label)
        grown = total[:, None] + frame
        grown[np.arange(len(beam)), last] = after_blank + frame[last]
        grown[:, blank] = -np.inf
        after_blank, after_label = total + frame[blank], after_label + frame[last]

        position = {node: index for index, node in enumerate(beam)}
        for index, node in enumerate(beam):
            parent, label = edges[node]
            if parent in position:
                after_label[index] = np.logaddexp(after_label[index], grown[position[parent], label])
                grown[position[parent], label] = -np.inf

        after_blank = np.concatenate([after_blank, np.full(grown.size, -np.inf)])
        after_label = np.concatenate([after_label, grown.ravel()])
        scores = np.logaddexp(after_blank, after_label)
        best = np.argsort(-scores, kind="stable")[: max(1, min(width, np.count_nonzero(scores > -np.inf)))]
        after_blank, after_label = after_blank[best], after_label[best]
        survivors = []
        for index in best.tolist():
            if index < len(beam):
                survivors.append(beam[index])
                continue
            parent, label = divmod(index - len(beam), len(frame))
            edge = (beam[parent], label)
            if edge not in nodes:
                nodes[edge] = len(edges)
                edges.append(edge)
            survivors.append(nodes[edge])
        beam = survivors

    paths = []
    for node, score in zip(beam, np.logaddexp(after_blank, after_label).tolist(), strict=True):
        path = []
        while node:
            node, label = edges[node]
            path.append(label)
        paths.append((score, path[::-1]))
    return paths
