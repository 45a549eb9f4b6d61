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
      The model has one dtype. The weights of its norms, and its biases, are rounded to that dtype
      when they are loaded. Every operation but the last matmul rounds its result once, to that
      dtype.
    steps:
      - x starts as each token's row of the embeddings, decoded and rounded to the dtype.
      - x passes through the model's blocks in order, as model.block says.
      - The logits are the matmul of `rms_norm(x)` with the head, and are f32.
    differs: transformers rounds the logits to the model's dtype.
    cases: ["model:*"]
  model.block:
    text: A block of the model takes these steps. Each norm and each matmul has its own weight.
    steps:
      - Set `h = rms_norm(x)`.
      - q, k and v are the matmuls of h, each with its bias if it has one.
      - In a Qwen3, each head of q and of k goes through an `rms_norm`.
      - >-
        `rotary` turns q and k, with the table of the config's theta and scaling. The first token's
        position is 0.
      - >-
        a is the `attention` of q, k and v, with the default scale, and with the block's window if
        it has one.
      - Set `x = add(x, matmul(a))`.
      - >-
        Set `h = rms_norm(x)`. g and u are the matmuls of h with the gate's weight and with the up
        projection's.
      - Set `x = add(x, matmul(silu_mul(g, u)))`.
    cases: ["model:*"]
  model.formats:
    text: >-
      Loading brings every matrix to a format that has kernels. A checkpoint's scales for
      activations and for the cache are not used.
    steps:
      - >-
        A GGUF's matrix in one of the `read_only_formats` is decoded to f32. It is quantized to the
        first of the `targets` that fits its rows and takes at least `more_bits` more bits for each
        weight, or else to the last one that fits.
      - >-
        A checkpoint with no quantized tensor is quantized as sb.quantize_checkpoint would do it, by
        default to `q8_0`.
      - A tied head is the embeddings as they are now.
      - Any matrix of a matmul that is still floats becomes `q8_0`.
    cases: ["model:*=llama"]
  model.folding:
    text: >-
      With folding on, each stored matrix that passes fold.outliers takes the `folded_matmul`, and
      any other takes the unfolded `matmul`. With folding off, each takes the unfolded one. A format
      that has no unfolded matmul is folded in either case. If such a matrix fails the test, it is
      decoded to f32 and quantized to `q8_0`.
    cases: ["model:*=llama"]
  model.adapter:
    text: >-
      With a LoRA adapter, a layer's result y for the input h becomes
      `add(y, linear(linear(h, A), B'))`. The adapter's matrices A and B are f32, and
      `B' = B * f32(s)`. Let `alpha` be the adapter's alpha, and r its rank. Then s is `alpha / r`
      or, for rsLoRA, `alpha / sqrt(r)`, worked out in f64.
    differs: peft applies the scale to the product.
    cases: ["model:*=qwen3"]
  model.sampling:
    text: >-
      The token at position n is what `sample` draws from the logits of position n - 1, with its
      prompt's seed and the position n. Its log-probability is its entry in the `log_softmax` of
      those logits.
    cases: ["model:*"]
  model.digest:
    text: >-
      The digest of n tokens is the SHA-256 of 8n bytes: their ids as little-endian int32, and then
      their log-probabilities as little-endian f32. The tokens of a prompt are not among them.
    cases: ["model:*"]
