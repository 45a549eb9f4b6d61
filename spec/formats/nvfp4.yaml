name: nvfp4
title: NVIDIA's FP4, with E2M1 elements and E4M3 scales under one for the tensor
home: torchao

blocks: {span: row, size: 16, tail: refused}

planes:
  codes: {dtype: uint8, record: {elements: 2, bytes: 1}}
  scales: {dtype: uint8, per: block}
  row_scales: {dtype: float32, per: row}
fields:
  code:
    plane: codes
    dtype: uint8
    per: element
    pieces: [{byte: 0, count: 2, bits: 4, lanes: [0, 4]}]
  scale: {plane: scales}
  row_scale: {plane: row_scales}

decoder: {minifloat: {exponent_bits: 2, mantissa_bits: 1}, scale: e4m3}
encoder: {family: scaled_minifloat}
# With 2, every level is an integer.
fold: {table_scale: 2}

rules:
  nvfp4.packing:
    text: >-
      Two codes of a row share a byte, with the even element in the low nibble. The scales lie in
      the order of their blocks. The tensor's scale is stored once for each row, so that matrices
      can be joined and stacked as they are.
    cases: ["quantize:nvfp4:values:*", "dequantize:nvfp4:codes:*"]
  nvfp4.codes:
    text: All the fields come from quantize.scaled_minifloat.
    differs: >-
      compressed-tensors keeps the reciprocal of the tensor's scale and divides by it, which moves a
      few codes.
    cases: ["quantize:nvfp4:ties:*", "quantize:nvfp4:extremes:*"]
  nvfp4.tail:
    text: Rows hold whole blocks. Other widths are refused.
    cases: ["*:nvfp4:refused:ragged"]
  nvfp4.value:
    text: >-
      A code decodes to `table[code]` times the block's scale, which dequantize.row_scale gives. The
      levels are those of E2M1.
    cases: ["dequantize:nvfp4:codes:*", "dequantize:nvfp4:scales:*"]
