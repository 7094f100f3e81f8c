"""What stands behind `slicerl.open_trainer`, in the place of the built-in training loop.

inputs   Checks what users give the verbs, and turns it into the clients' own types.
samples  Remembers what was sampled, so that datums get their routing and their lag.
steps    Sums up what the verbs did as the metrics of a step.
calls    Carries calls from users' threads to the event loop, and their results back.
verbs    Carries the calls out, with the clients and the saver that the built-in loop uses.
"""
