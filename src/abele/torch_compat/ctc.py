"""The two halves of torch's CTC loss, for callers that cannot use autograd to join them."""

import torch

#: `(log_probs, targets, input_lengths, target_lengths, blank, zero_infinity) -> (losses, alphas)`
ctc_forward = torch.ops.aten._ctc_loss.default
#: `(gradient, log_probs, targets, input_lengths, target_lengths, losses, alphas, blank, zero_infinity) -> gradient`
ctc_backward = torch.ops.aten._ctc_loss_backward.default
