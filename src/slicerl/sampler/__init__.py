"""The inference engine that samples replies: continuous batching over a paged KV cache.

Read it in this order:

    requests       What a controller asks for, and what it gets back.
    client         The controller's side: an async `generate`, and the loop of dispatches.
    engine         One host's side. A dispatch is schedule, copy pages, prefill, decode.
    scheduler      Which sequences run, which are preempted, and what is prefilled.
    block_manager  Which pages each sequence holds, and the prefix cache.
    inputs         The scheduler's output as arrays of fixed shape.
    model_runner   The compiled programs.
    paged_cache    How attention layers write and read their pages.
    delta_cache    How delta-rule layers read and write their states.
    chips          How those arrays lie on the chips.
    sampling       From logits to a token: temperature, top-k and top-p.
    weights        Fetching a new version of the weights, and swapping it in.
    sizes          The mesh, the batch widths and the size of the cache.

Only engine, model_runner, sampling and weights import JAX.
"""
