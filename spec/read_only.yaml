# ggml's types that have no encoder and no kernels. A GGUF's tensor of such a type is decoded on the
# host by the gguf package, and loaders convert it (model.formats). Any other type that formats/ lacks
# is only listed and copied.

formats: [iq1_s, iq1_m, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s, tq1_0, tq2_0, ggml_nvfp4]
targets: [q4_k, q5_k, q6_k, q8_0]
# Two more bits add a quarter of the error, and so 3% to its root mean square.
more_bits: 1.75
