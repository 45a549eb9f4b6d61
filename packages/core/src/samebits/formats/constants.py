"""The spec as flat, named constants, which is how every backend's kernels get it."""

from typing import TypeAlias

import numpy as np

from samebits import spec
from samebits.folding.tiling import FIELDS, TileField, Tiling
from samebits.formats import codebook
from samebits.formats.encoding import Encoding

Constant: TypeAlias = bool | int | float | tuple[int, ...] | tuple[float, ...]

_MULTIPLIERS = {
    "limit/amax": "limit_over_amax",
    "1/step": "inverse_step",
    "(1/amax)*limit": "inverse_amax_times_limit",
}
CHOICES = {
    "FAMILY": (
        *("none", "codebook", "nearest", "minifloat", "symmetric", "range"),
        *("peak", "peak_search", "range_search", "min_max"),
        *("code_search", "table_search", "scaled_minifloat"),
    ),
    "MULTIPLIER": tuple(_MULTIPLIERS.values()),
}
"""What `choices_of` picks from, as identifiers."""


def shared() -> dict[str, Constant]:
    """The constants of no particular format. Those of an operation start with its name."""
    loaded = spec.load()
    arithmetic, matmul = loaded.arithmetic, loaded.matmul
    return {
        "NAN_F32": arithmetic.nan("float32"),
        "NAN_F16": arithmetic.nan("float16"),
        "NAN_BF16": arithmetic.nan("bfloat16"),
        "BLOCK_FLOOR": arithmetic.block_floor,
        "RECIPROCAL_CEILING": arithmetic.reciprocal_ceiling,
        "RECIPROCAL_PRESCALE": arithmetic.reciprocal_prescale,
        "SEARCH_FLOOR": arithmetic.search_floor,
        "SEARCH_PRODUCT_FLOOR": arithmetic.search_product_floor,
        "SEARCH_CEILING": arithmetic.search_ceiling,
        "LOG2_E": arithmetic.log2_e,
        "LN_2": arithmetic.ln_2,
        "ROOT_HALF": arithmetic.root_half,
        **{f"EXP2_{i}": each for i, each in enumerate(arithmetic.exp2_polynomial)},
        **{f"LOG_{i}": each for i, each in enumerate(arithmetic.log_polynomial)},
        "TENTH": spec.TENTH,
        "LEAST_E4M3_SCALE": spec.E4M3.smallest_normal,
        "LARGEST_E4M3_SCALE": spec.E4M3.largest,
        "FACTOR_FLOOR": matmul.factor_floor,
        "UNIT_ELEMS": matmul.unit_elems,
        "SLICES": matmul.slices,
        "CELL_SCALE": codebook.CELL_SCALE,
        "X_FILL": loaded.common_fill("quantize"),
        "PLANE_FILL": loaded.common_fill("dequantize", "prepare"),
        "MATMUL_FILL": loaded.common_fill("matmul"),
        "CAST_FILL": loaded.common_fill(*loaded.casts),
        **{f"fold_{name}".upper(): value for name, value in vars(loaded.fold).items()},
        **{
            f"{operation.name}_{name}".upper(): value
            for operation in loaded.operations.values()
            if operation.namespace not in ("", "cast")
            for name, value in _of_operation(operation).items()
        },
    }


def _of_operation(operation: spec.Operation) -> dict[str, Constant]:
    fills = {f"{name}_fill": operand.fill for name, operand in operation.operands.items()}
    return fills | vars(spec.load().constants(operation.name))


def _table_words(table: tuple[int, ...]) -> dict[str, Constant]:
    words = np.array(table or (0,) * 16, np.int8).view("<i4")
    return {f"TABLE_WORD_{i}": int(word) for i, word in enumerate(words)}


def of_tiling(tiling: Tiling) -> dict[str, Constant]:
    """For the folded matmul. A field that the tiles do not hold has no values."""
    found: dict[str, Constant] = {
        "TILE_BYTES": tiling.tile_bytes,
        "CODE_BITS": tiling.code_bits,
        "CODE_OFFSET": tiling.code_offset,
        "HAS_TABLE": bool(tiling.table),
        **_table_words(tiling.table),
        "FLOAT_LEVELS": tiling.float_levels,
        "SUB_BLOCK_ELEMS": tiling.sub_block_elems,
        "LEVEL_FACTOR": tiling.level_factor,
        "UE8M0_SCALES": tiling.ue8m0_scales,
        "ADDS_MINIMUM": tiling.adds_minimum,
        "PAIRED_SUB_SCALES": tiling.paired_sub_scales,
        "NARROW": tiling.narrow,
    }
    for name in FIELDS:
        field = tiling.fields.get(name, TileField("uint8", 0, 0))
        found |= {f"{name.upper()}_VALUES": field.values, f"{name.upper()}_START": field.start}
    return found


def choices_of(encoding: Encoding) -> dict[str, str]:
    encoder = encoding.format.encoder
    return {
        "FAMILY": getattr(encoder, "family", "none"),
        "MULTIPLIER": _MULTIPLIERS[getattr(encoder, "multiplier", "limit/amax")],
    }


def of(encoding: Encoding) -> dict[str, Constant]:
    """Every format has every name, so that a kernel's untaken branches still compile."""
    format, encoder = encoding.format, encoding.format.encoder
    before, after = encoding.divisor_factors or (1.0, 1.0)
    cells = codebook.cells(encoder) if isinstance(encoder, spec.CodebookEncoder) else ()
    nearest = isinstance(encoder, spec.NearestEncoder)
    ranks = codebook.ranks(format.decoder.table) if nearest else codebook.Ranks(0, 0, (0,))
    minifloat, nested = format.decoder.minifloat, encoding.nested
    is_weight = format.matmul is not None
    return {
        "BLOCK_ELEMS": encoding.block_elems or 0,
        "SUB_BLOCK_ELEMS": encoding.sub_block_elems or 0,
        "BLOCK_ROWS": format.blocks.rows,
        "SCALE_FLOOR": encoding.scale_floor,
        "UE8M0_SCALES": format.decoder.scale == "ue8m0",
        "E4M3_SCALES": format.decoder.scale == "e4m3",
        "SCALE_CARRY": encoding.scale_carry,
        "OUTER_BLOCKS": (nested and nested.block_elems) or 1,
        "NESTED_TABLE": nested.format.decoder.table if nested else (0.0,),
        "NESTED_SCALE_FLOOR": (nested or encoding).scale_floor,
        "PADDED": format.blocks.tail == "padded",
        "LARGEST_CODE": encoding.largest_code,
        "ZERO_CODE": encoding.zero_code,
        "OFFSET": format.decoder.offset,
        "SUB_SCALE_OFFSET": format.decoder.sub_scale_offset,
        "ADDS_MINIMUM": encoding.adds_minimum,
        "TABLE_SIZE": len(format.decoder.table),
        "TABLE": format.decoder.table or (0.0,),
        "HAS_DIVISOR": encoding.divisor_factors is not None,
        "DIVISOR_BEFORE": before,
        "DIVISOR_AFTER": after,
        "CELL_THRESHOLDS": tuple(cell.threshold for cell in cells) or (0.0,),
        "CELL_CODES": tuple(cell.above << 8 | cell.below for cell in cells) or (0,),
        "RANK_SHIFT": ranks.shift,
        "FIRST_RANK": ranks.first,
        "LAST_RANK": ranks.first + len(ranks.entries) - 1,
        "RANKS": tuple(entry % 2**32 for entry in ranks.entries),
        "SIGN_CODE": getattr(minifloat or encoder, "sign_code", 0),
        "MANTISSA_BITS": getattr(minifloat, "mantissa_bits", 0),
        "SMALLEST_NORMAL_LEVEL": getattr(minifloat, "smallest_normal", 1.0),
        "LARGEST_LEVEL": getattr(minifloat, "largest", 1.0),
        "LARGEST_LEVEL_LOG2": getattr(minifloat, "largest_log2", 0),
        "HAS_NAN_LEVELS": getattr(minifloat, "has_nan", False),
        "LIMIT": float(getattr(encoder, "limit", 1)),
        "TIES_AWAY": int(getattr(encoder, "ties", None) == "away"),
        "STORES_AMAX": getattr(encoder, "stores", None) == "amax",
        "ZERO_BLOCK_SCALE": float(getattr(encoder, "zero_block_scale", 0)),
        "ZERO_BLOCK_CODE": getattr(encoder, "zero_block_code", 0),
        "SYMMETRIC_RANGE": encoding.params.get("symmetric", False),
        "ELEMENT_FLOOR": encoding.element_floor,
        "ABSOLUTE_ERROR": getattr(encoder, "error", None) == "absolute",
        "SEARCH_ROUNDS": getattr(encoder, "rounds", 0),
        "TABLE_STEPS": getattr(encoder, "steps", 0),
        "FIRST_TRIAL": getattr(encoder, "first_trial", 0.0),
        "TRIALS_BELOW": -getattr(encoder, "first_tenth", 0),
        "TRIALS_ABOVE": getattr(encoder, "last_tenth", 0),
        "LOWEST_SUB_SCALE": float(encoding.sub_scale_range[0]),
        "HIGHEST_SUB_SCALE": float(encoding.sub_scale_range[1]),
        **_table_words(encoding.integer_table),
        "X_BLOCK_ELEMS": (encoding.activation.block_elems or 0) if is_weight else 0,
        "TERMS_PER_BLOCK": encoding.terms_per_block if is_weight else 1,
        "PRODUCT_FACTOR": encoding.product_factor if is_weight else 1.0,
        "SCALE_STRIDE": int(format.blocks.size != "tensor"),
    }
