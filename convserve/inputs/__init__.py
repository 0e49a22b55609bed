"""Everything that turns a payload or a file into a tensor.

Input is first unpacked into raw samples (`payloads`, `readers`), which is cheap and tells how much work is
ahead. `fitting` then makes each raw sample a float32 array of the model's shape.
"""
