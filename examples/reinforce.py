"""A short loop of on-policy reinforcement learning, in which the trainer agrees with the sampler.

It samples a group of answers with `generate`, and makes the ones with more digits likelier. Each
step prints the largest gap between the sampler's log-probabilities and the training pass's.
"""

import argparse
import tempfile
from collections.abc import Sequence
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import samebits as sb
from samebits.torch import SamebitsConfig, log_softmax

PROMPTS = ("The year was", "Once upon a time, in a small town, there were")


def chosen(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return log_softmax(logits).gather(2, tokens[..., None])[..., 0]


def sample(model: Any, prompts: Any, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The prompts with their answers, and the log-probabilities of those answers' tokens."""
    made = model.eval().generate(
        **prompts,
        do_sample=True,
        top_k=0,
        min_new_tokens=count,
        max_new_tokens=count,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return made.sequences, chosen(torch.stack(made.logits, 1), made.sequences[:, -count:])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a float model")
    add("--steps", type=int, default=3)
    add("--group", type=int, default=4, help="answers to each prompt")
    add("--tokens", type=int, default=12, help="tokens in an answer")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--stock", action="store_true", help="keep transformers' own norms and attention")
    options = parser.parse_args(arguments)
    if min(options.steps, options.tokens, options.group - 1) < 1:
        parser.error("--steps and --tokens must be at least 1, and --group at least 2")
    count, gaps = options.tokens, []
    torch.manual_seed(0)

    # Most CPUs would take minutes for a gradient in bf16.
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    config = SamebitsConfig("nf4", reproducible=not options.stock)
    model: Any = AutoModelForCausalLM.from_pretrained(
        options.model, quantization_config=config, dtype=dtype, device_map=options.device
    )
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = [each for each in PROMPTS for _ in range(options.group)]
    prompts = tokenizer(texts, padding=True, return_tensors="pt").to(options.device)
    mask = torch.nn.functional.pad(prompts.attention_mask, (0, count), value=1)

    for step in range(1, options.steps + 1):
        ids, sampled = sample(model, prompts, count)
        answers = tokenizer.batch_decode(ids[:, -count:])
        rewards = sampled.new_tensor([sum(map(str.isdigit, each)) for each in answers])
        groups = rewards.view(-1, options.group)
        advantages = (groups - groups.mean(1, keepdim=True)).view(-1, 1)

        logits = model.train()(input_ids=ids, attention_mask=mask, use_cache=False).logits
        trained = chosen(logits[:, -count - 1 : -1], ids[:, -count:])
        loss: Any = -(advantages * trained).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        gaps.append((trained - sampled).abs().max().item())
        print(f"step {step}  mean reward {rewards.mean():.2f}  largest gap {gaps[-1]:g}")

    # The same adapter, in an engine that has no torch.
    ids, sampled = sample(model, prompts, count)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        engine = sb.Model.load(options.model, "nf4", dtype=dtype, adapter=folder)
    scores = engine.score([row[real == 1].tolist() for row, real in zip(ids, mask, strict=True)])
    scored = torch.stack([torch.from_numpy(each[-count:]) for each in scores])
    gaps.append((scored - sampled.cpu()).abs().max().item())
    print(f"sb.Model on {engine.backend}, with the adapter: largest gap {gaps[-1]:g}")
    if any(gaps) and not options.stock:
        raise SystemExit("The log-probabilities differ.")


if __name__ == "__main__":
    main()
