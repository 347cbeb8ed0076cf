import torch

from transformers_cosvq.distillation.optimizer import DiagonalNewton


def test_experts_without_a_gradient_do_not_shrink_the_step():
    gradient = torch.tensor([1.0, -1, 0, 0, 0])
    update = DiagonalNewton(is_expert=gradient == 0).step(gradient)
    torch.testing.assert_close(update, -gradient)
