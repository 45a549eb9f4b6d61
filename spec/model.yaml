# What sb.Model makes of a checkpoint, in terms of the operations.

rules:
  model.promise:
    text: >-
      The weights, the dtype, the choice of matmul and the ids up to a position decide that position's
      logits. The backend, the other sequences of a batch, the pieces in which the ids are fed, and
      the sizes of chunks and pages change no bit.
    cases: ["model:*"]
  model.graph:
    text: >-
      x starts as each token's row of the embeddings, decoded and rounded to the model's dtype. It
      passes through the blocks in order. The logits are the matmul of rms_norm(x) with the head, in
      f32. Every other operation rounds its result once, to the dtype. The weights of norms, and
      biases, are rounded to the dtype when they are loaded.
    differs: transformers rounds the logits to the model's dtype.
    cases: ["model:*"]
  model.block:
    text: >-
      (1) h = rms_norm(x). (2) q, k and v are the matmuls of h, each with its bias if it has one.
      (3) In a Qwen3, each head of q and of k goes through an rms_norm. (4) rotary turns q and k, with
      the table of the config's theta and scaling. The first token's position is 0. (5) a is attention
      of q, k and v, with the default scale and the block's window if it has one. (6) x = add(x, the
      matmul of a). (7) h = rms_norm(x). (8) gate and up are the matmuls of h. (9) x = add(x, the
      matmul of silu_mul(gate, up)).
    cases: ["model:*"]
  model.formats:
    text: >-
      A checkpoint with no quantized tensor is first quantized as quantize_checkpoint would, by
      default to q8_0. Any matrix of a matmul that is still floats then becomes q8_0. A tied head is
      the embeddings as they are after the first of these steps. Before all that, a GGUF's matrix of a
      format of read_only.yaml is decoded to f32. It is quantized to the first of that file's targets
      that fits its rows and takes at least its more_bits more for each weight, or else to the last that
      fits. A checkpoint's scales for activations and for the cache are not used.
    cases: ["model:*=llama"]
  model.folding:
    text: >-
      With folding, each stored matrix that passes fold.outliers takes the folded matmul, and any
      other the unfolded one. Without, each takes the unfolded one. A format that has no unfolded
      matmul is folded in either case or, if it fails that test, decoded to f32 and quantized to q8_0.
    cases: ["model:*=llama"]
  model.adapter:
    text: >-
      With a LoRA adapter, a layer's result y becomes add(y, linear(linear(h, A), B')). A and B are
      f32, and B' = B * f32(s). s is alpha / r or, for rsLoRA, alpha / sqrt(r), worked out in f64.
    differs: peft applies the scale to the product.
    cases: ["model:*=qwen3"]
  model.sampling:
    text: >-
      The token at position n is what sample draws from the logits of position n - 1, with its
      prompt's seed and the position n. Its log-probability is its entry of log_softmax of those logits.
    cases: ["model:*"]
  model.digest:
    text: >-
      The digest of n tokens is the SHA-256 of 8n bytes: their ids as little-endian int32, and then
      their log-probabilities as little-endian f32. The tokens of a prompt are not among them.
    cases: ["model:*"]
