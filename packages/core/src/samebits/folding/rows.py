"""What folding works out once for each row of a weight, and its test for outliers."""

from collections.abc import Callable

import numpy as np

from samebits import spec
from samebits.arrays import HostArray
from samebits.errors import OutlierError
from samebits.folding.tiling import Tiling
from samebits.formats.encoding import Encoding
from samebits.reference import floats


def over_runs(combine: Callable[..., HostArray], values: HostArray, run: int) -> HostArray:
    """Combines each `run` columns. NumPy reduces a short axis several times more slowly."""
    while run > 1:
        values, run = combine(values[:, 0::2], values[:, 1::2]), run // 2
    return values


def amaxes(
    encoding: Encoding, tiling: Tiling, codes: HostArray, terms: dict[str, HostArray]
) -> tuple[HostArray, HostArray]:
    """fold.amax: the amax of each run of fold.outliers, and each row's A.

    `terms` has dw, and maybe mw and zero_point, for equal pieces of the rows. A magnitude is
    largest at the lowest or the highest level of its piece.
    """
    constants, format, dw = spec.load().fold, encoding.format, terms["dw"]
    piece = codes.shape[1] // dw.shape[1]
    if format.decoder.table:
        table = np.abs(np.array(tiling.table or format.decoder.table, np.float32))
        levels, ranks = np.unique(table, return_inverse=True)
        ends = [levels[over_runs(np.maximum, ranks.astype(np.uint8).take(codes), piece)]]
    else:
        zero = np.float32(tiling.code_offset) + terms.get("zero_point", floats.ZERO)
        ends = [over_runs(end, codes, piece) - zero for end in (np.minimum, np.maximum)]
    mw = terms.get("mw", floats.ZERO)
    largest = np.maximum.reduce([np.abs(qw * dw - mw) for qw in ends])
    amax = np.maximum(largest, np.abs(mw) * np.float32(constants.minimum_share))
    if least := (format.fold and format.fold.least_level) or format.decoder.divisor:
        bound = np.where(np.any(ends, axis=0), np.float32(least) * np.abs(dw), floats.ZERO)
        amax = np.maximum(amax, bound)
    return over_runs(np.maximum, largest, constants.outlier_run // piece), amax.max(axis=1)


def factors(tiling: Tiling, amax: HostArray) -> HostArray:
    """Each row's F, which scales its weights to integers, and Dw, the step of those."""
    constants = spec.load().fold
    top = constants.limit << (0 if tiling.float_levels else constants.fraction_bits)
    usable = np.isfinite(amax) & (amax >= np.float32(constants.amax_floor))
    factor = np.where(usable, np.float32(top) / amax, floats.ZERO)
    step = np.where(usable, amax / np.float32(constants.limit), floats.ZERO)
    return np.stack([factor, np.where(np.isfinite(amax), step, floats.NAN)], axis=-1)


def fixed_point(value: HostArray, factor: HostArray) -> HostArray:
    """The r or c of fold.codes. One out of range is never used, and becomes 0."""
    scaled = np.rint(value * factor)
    return np.where(np.abs(scaled) < np.float32(2**30), scaled, floats.ZERO).astype(np.int32)


def float_factor(dw: HostArray, factor: HostArray) -> HostArray:
    """fold.float_levels."""
    most = np.float32(spec.load().fold.largest_float_factor)
    return np.where(factor == 0, floats.ZERO, np.clip(dw * factor, -most, most)).astype(np.float16)


def check_outliers(run_amax: HostArray, name: str) -> None:
    """fold.outliers, for one matrix."""
    # As bits, since a CPU in a flush mode would take a subnormal for 0.
    bits = run_amax.view(np.uint32)
    bits = np.where(np.isfinite(run_amax) & (bits >> 23 > 0), bits, 0)
    most, run = spec.load().fold.outlier_ratio, spec.load().fold.outlier_run
    if not bits.any():
        return
    usual, largest = _lower_median(bits), bits.max(axis=1).view(np.float32).astype(np.float64)
    for row in np.flatnonzero(largest > most * usual):
        if largest[row] > most * (median := max(usual, _lower_median(bits[row]))):
            raise OutlierError(
                f"{name} cannot be folded: row {row} has a weight of {largest[row]:.3g}, which is "
                f"{largest[row] / median:.0f} times the median amax of {run} "
                f"consecutive weights. Beyond {most} times, the rest of such a row loses too many "
                "bits; leave it unfolded"
            )


def _lower_median(bits: HostArray) -> float:
    """The median of the floats that are not 0, from their bits."""
    counted = bits[bits > 0].view(np.float32)
    middle = (counted.size - 1) // 2
    return float(np.partition(counted, middle)[middle])
