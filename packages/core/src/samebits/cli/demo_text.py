"""Generates with SmolLM2, and compares the digests with those that other machines gave."""

import time
from pathlib import Path

import samebits as sb
from samebits.backend import registry
from samebits.cli import output
from samebits.files import jsons

DIGESTS = Path(__file__).with_name("demo_digests.json")


def run(checkpoint: sb.Checkpoint, backend: str | None) -> bool:
    """Prints the generations, and returns whether every digest is the known one."""
    known = jsons.read(DIGESTS)
    chosen = registry.fastest() if backend is None else registry.get_backend(backend)
    device = registry.devices(chosen)[0]
    print(f"Quantizing to {known['format']}, on {chosen.name}: {device.name}", flush=True)
    if chosen.name == registry.REFERENCE:
        print("The reference takes minutes. For seconds, run: pip install ./packages/cpu")
    with output.progress() as progress:
        model = sb.Model.load(checkpoint, known["format"], chosen, progress=progress)
    prompts, same = [model.chat_prompt(each) for each in known["prompts"]], True

    def show(index: int, result: sb.Generation, expected: str) -> bool:
        verdict = "the same" if result.digest == expected else f"DIFFERENT from {expected[:16]}"
        output.show(f"  > {known['prompts'][index]}\n    {' '.join(str(result.text).split())}")
        output.show(f"    digest {result.digest[:16]}: {verdict}")
        return result.digest == expected

    for name, case in known["runs"].items():
        print(f"\nIn one batch, {name}:", flush=True)
        for index, result in enumerate(model.generate(prompts, **case["options"])):
            same &= show(index, result, case["digests"][index])
    case, last, times = known["runs"]["greedy"], len(prompts) - 1, list[float]()
    print("\nAlone, greedy:", flush=True)
    (result,) = model.generate(
        prompts[last:], **case["options"], on_token=lambda *_: times.append(time.perf_counter())
    )
    same &= show(last, result, case["digests"][last])
    if len(times) > 1:
        print(f"    {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens a second")
    print("\nA digest covers the tokens and every bit of their log-probabilities.")
    print(f"These are {'the' if same else 'NOT the'} digests of {known['given_by']}.")
    return same
