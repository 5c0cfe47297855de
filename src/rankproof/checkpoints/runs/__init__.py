"""Audits several checkpoints at once: the steps of a run, or several paths.

`steps.py` finds a folder's steps, `siblings.py` says what one lacks that the others have, `survey.py` audits them in
order, and `verdict.py` makes one report of all.
"""
