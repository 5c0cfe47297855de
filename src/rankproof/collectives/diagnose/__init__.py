"""What a wrong buffer holds, and which failures have one cause.

On the rank that saw a wrong call: `diagnoser` takes a `WrongCall`, `diff` finds the wrong bytes, and `explain` tests
hypotheses against them. The families are `fills`, `copies`, `rearrangements`, `reductions` and `precision`.
The result is an `Observation`, which is small enough to send to every rank.

After the sweep, on every rank alike: `causes` groups the failed cases.
"""
