"""recado and its peers, side by side. Run `python -m benchmarks --help`.

`lines` says what is compared, `measure` takes one measurement, `worker` is the process under
test, and `sides` holds the little that differs between one library and the next.
"""
