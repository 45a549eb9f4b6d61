"""Tiny models of transformers, for the tests of the torch layers."""

import torch
import transformers

TOKENS = torch.arange(3, 15).reshape(2, 6)


def random_model(family, settings, kind=transformers.AutoModelForCausalLM):
    """Its biases are not zero, as transformers would leave them."""
    torch.manual_seed(0)
    model = kind.from_config(transformers.AutoConfig.for_model(family, **settings)).eval()
    for name, value in model.named_parameters():
        if name.endswith("bias"):
            value.data.normal_(0, 0.2)
    return model


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


def assert_close(model, oracle):
    torch.testing.assert_close(logits(model), logits(oracle), rtol=1e-4, atol=1e-4)


def packed(model):
    return sum(m.weight.numel() for m in model.modules() if hasattr(m, "quantized_weight"))
