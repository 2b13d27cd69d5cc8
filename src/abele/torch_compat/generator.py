"""The insides of torch's generator of random numbers."""

import torch

_MARK = 0x0ABE1E


def start_marked_stream() -> None:
    """Seed the generator with 0, but label its state with another seed, so that any seeding by others shows."""
    state = torch.default_generator.manual_seed(0).get_state()
    state[:8] = torch.tensor([_MARK]).view(torch.uint8)
    torch.default_generator.set_state(state)


def is_marked() -> bool:
    return torch.default_generator.initial_seed() == _MARK
