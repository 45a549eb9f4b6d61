"""`samebits quantize`, `inspect` and `convert`."""

import argparse
import os
import sys
from typing import Any

import samebits as sb
from samebits.cli import output
from samebits.errors import printable
from samebits.files import jsons, schemes
from samebits.files.output.staging import Output

_MODEL = "a safetensors or GGUF file, a folder, or a Hub name"
_LAYOUTS = ", ".join(schemes.NAMES)


def add_to(commands: Any) -> None:
    add = _command(commands, quantize, "quantize a float model's weights")
    add("model", metavar="MODEL", help=_MODEL)
    add("--format", required=True, help="such as nf4, int4_group, mxfp4, q8_0, or the mix q4_k_m")
    add("--layout", help=f"one of {_LAYOUTS} (default: the format's own)")
    add_format_params(add)
    for flag, text in (("--include", "only"), ("--exclude", "none of")):
        text = f"quantize {text} the tensors that match; repeatable"
        add(flag, action="append", default=[], metavar="PATTERN", help=text)
    _add_output(add)

    add = _command(commands, inspect, "list each tensor's format, size, digest and error")
    add("model", metavar="FILE", help=_MODEL)
    add("--against", metavar="ORIGINAL", help="the checkpoint to measure errors against")
    add("--against-revision", metavar="REVISION", help="of ORIGINAL, if that is a Hub name")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--html", metavar="PATH", help="also write a report with plots")

    add = _command(commands, convert, "repack a checkpoint in another layout")
    add("model", metavar="IN", help=_MODEL)
    add("--to", required=True, metavar="LAYOUT", help=f"one of {_LAYOUTS}")
    add("--requantize", action="store_true", help="allow values to change")
    add("--format", help="what to requantize to (default: the layout's usual one)")
    add_format_params(add)
    _add_output(add)


def add_format_params(add: Any) -> None:
    add("--block-size", type=int, metavar="N", help="for nf4, fp4 and int4_group")
    add("--nested", action="store_true", default=None, help="for nf4 and fp4: quantize the scales")
    add("--symmetric", action="store_true", default=None, help="for int4_group: no zero points")
    add("--scale-rule", type=jsons.word, metavar="RULE", help="for mxfp4: floor, even, rceil, ceil")


def format_params(options: argparse.Namespace) -> dict[str, Any]:
    names = ("block_size", "nested", "symmetric", "scale_rule")
    given = {name: getattr(options, name) for name in names}
    return {name: value for name, value in given.items() if value is not None}


def _add_output(add: Any) -> None:
    add("-o", "--out", required=True, help="a folder, or a .gguf or .safetensors file")
    add("--max-shard-size", metavar="SIZE", help="split a folder's weights, as in 5GB")


def _command(commands: Any, run: Any, text: str) -> Any:
    parser = commands.add_parser(run.__name__, help=text, description=text)
    parser.set_defaults(run=run)
    add = parser.add_argument_group("common options").add_argument
    add("--revision", help="a branch, tag or commit of a Hub name (default: main)")
    add(
        "--backend",
        metavar="NAME",
        help="where to compute (default: cpu if installed, or reference)",
    )
    add("--overwrite", action="store_true", help="replace existing output")
    add("-q", "--quiet", action="store_true", help="show no progress")
    return parser.add_argument


def quantize(options: argparse.Namespace) -> None:
    # For a format that GGUF shares with another layout, the output's name decides.
    in_gguf = jsons.word(options.format) in schemes.formats(schemes.GGUF)
    by_name = schemes.GGUF if in_gguf and options.out.lower().endswith(".gguf") else None
    checkpoint = sb.quantize_checkpoint(
        open_checkpoint(options.model, options.revision, options),
        options.format,
        layout=options.layout or by_name,
        include=options.include,
        exclude=options.exclude,
        backend=options.backend,
        **format_params(options),
    )
    _save(checkpoint, options)


def convert(options: argparse.Namespace) -> None:
    checkpoint = sb.convert_checkpoint(
        open_checkpoint(options.model, options.revision, options),
        options.to,
        requantize=options.requantize,
        format=options.format,
        backend=options.backend,
        **format_params(options),
    )
    _save(checkpoint, options)


def inspect(options: argparse.Namespace) -> None:
    if options.against is None and options.against_revision is not None:
        raise sb.ArgumentError("--against-revision needs --against")
    checkpoint = open_checkpoint(options.model, options.revision, options)
    against = page = None
    if options.against is not None:
        against = open_checkpoint(options.against, options.against_revision, options)
    if options.html is not None:
        inputs = [checkpoint] if against is None else [checkpoint, against]
        page = Output(options.html, overwrite=options.overwrite, inputs=inputs)
    with output.progress(options.quiet) as progress:
        report = sb.inspect_checkpoint(
            checkpoint, against, backend=options.backend, progress=progress
        )
    if page is not None:
        with page.staged() as path:
            path.write_text(report.to_html(), encoding="utf-8")
    output.show(report.to_json() if options.json else report.to_text())


def open_checkpoint(name: str, revision: str | None, options: argparse.Namespace) -> sb.Checkpoint:
    if options.quiet or not sys.stderr.isatty():
        # Read when the Hub's client is imported, which a local path never does.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    return sb.load(name, revision=revision)


def _save(checkpoint: sb.Checkpoint, options: argparse.Namespace) -> None:
    with output.progress(options.quiet, in_logs=True) as progress:
        sb.save(
            checkpoint,
            options.out,
            max_shard_size=options.max_shard_size,
            overwrite=options.overwrite,
            progress=progress,
        )
    if not options.quiet:
        formats = [entry.format for entry in checkpoint._entries.values()]
        counts = ", ".join(f"{formats.count(name)} {name}" for name in sorted(set(formats)))
        output.show(f"Wrote {printable(options.out)} ({checkpoint.layout}): {counts}")
